{{- $policy := .Values.networkPolicy -}}
{{- if $policy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "margrave.metadata" (dict "root" .) }}
spec:
  podSelector:
    matchLabels:
      {{- include "margrave.serverLabels" . | nindent 6 }}
  policyTypes:
    - Ingress
    {{- /* A server needs egress only to download models. */}}
    {{- if or $policy.egress (not (or .Values.model.initContainer .Values.model.store)) }}
    - Egress
    {{- end }}
  ingress:
    - ports:
        - {port: http, protocol: TCP}
      from:
        - podSelector:
            matchLabels:
              {{- include "margrave.releaseLabels" . | nindent 14 }}
              app.kubernetes.io/component: test
        {{- $policy.from | default (list (dict "podSelector" dict)) | toYaml | nindent 8 }}
  {{- with $policy.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
