{{- $isExternal := or .Values.ingress.enabled (ne .Values.service.type "ClusterIP") -}}
{{- if and $isExternal (not (or .Values.apiKey.existingSecret .Values.apiKey.allowAnonymous)) -}}
{{- fail "An Ingress, NodePort or LoadBalancer would expose the model without authentication. Set apiKey.existingSecret, or apiKey.allowAnonymous=true." -}}
{{- end -}}
apiVersion: v1
kind: Service
{{ include "margrave.metadata" (dict "root" . "annotations" .Values.service.annotations) }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "margrave.serverLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http
      appProtocol: http
