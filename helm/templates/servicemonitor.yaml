{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "margrave.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "margrave.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if and .Values.apiKey.existingSecret (not .Values.server.publicMetrics) }}
      authorization:
        type: Bearer
        credentials:
          name: {{ quote .Values.apiKey.existingSecret }}
          key: {{ quote .Values.apiKey.key }}
      {{- end }}
{{- end }}
