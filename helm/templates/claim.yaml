{{- if .Values.model.createClaim -}}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "margrave.metadata" (dict "root" . "suffix" "models" "annotations" (dict "helm.sh/resource-policy" "keep")) }}
spec:
  accessModes: [{{ .Values.model.accessMode }}]
  {{- with .Values.model.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.model.size }}
{{- end }}
