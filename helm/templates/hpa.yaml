{{- $autoscaling := .Values.autoscaling -}}
{{- if $autoscaling.enabled -}}
{{- if gt (int $autoscaling.minReplicas) (int $autoscaling.maxReplicas) -}}
{{- fail (printf "autoscaling.minReplicas (%v) must not exceed autoscaling.maxReplicas (%v)." $autoscaling.minReplicas $autoscaling.maxReplicas) -}}
{{- end -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "margrave.metadata" (dict "root" .) }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "margrave.fullname" . }}
  minReplicas: {{ int $autoscaling.minReplicas }}
  maxReplicas: {{ int $autoscaling.maxReplicas }}
  metrics:
    {{- if .Values.sidecars }}
    - type: ContainerResource
      containerResource:
        container: server
    {{- else }}
    - type: Resource
      resource:
    {{- end }}
        name: cpu
        target:
          {{- $percent := int $autoscaling.targetCPUUtilizationPercentage }}
          {{- if $autoscaling.targetCPU }}
          type: AverageValue
          averageValue: {{ include "margrave.quoteValue" $autoscaling.targetCPU }}
          {{- /* Small requests saturate at one core, so utilization of a larger CPU request might never reach the target. */}}
          {{- else if gt (include "margrave.parseQuantity" .Values.resources.requests.cpu | float64) 1.0 }}
          type: AverageValue
          averageValue: {{ mul 10 $percent }}m
          {{- else }}
          type: Utilization
          averageUtilization: {{ $percent }}
          {{- end }}
{{- end }}
