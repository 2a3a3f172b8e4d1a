{{- if and .Values.training.enabled .Values.training.schedule -}}
{{- $labels := merge dict (.Values.training.podLabels | default dict) (include "margrave.podLabels" . | fromYaml) -}}
{{- $annotations := merge dict (.Values.training.podAnnotations | default dict) (.Values.podAnnotations | default dict) -}}
apiVersion: batch/v1
kind: CronJob
{{ include "margrave.metadata" (dict "root" . "suffix" "train") }}
spec:
  schedule: {{ quote .Values.training.schedule }}
  {{- with .Values.training.timeZone }}
  timeZone: {{ quote . }}
  {{- end }}
  suspend: {{ .Values.training.suspend }}
  {{- /* Without a deadline, the controller starts the last missed run as soon as `suspend` is unset. */}}
  startingDeadlineSeconds: 300
  concurrencyPolicy: Forbid
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      {{- include "margrave.trainingJobSpec" (dict "root" . "labels" $labels "annotations" $annotations) | nindent 6 }}
{{- end }}
