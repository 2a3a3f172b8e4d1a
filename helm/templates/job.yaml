{{- $training := .Values.training -}}
{{- if and $training.enabled $training.runOnChange -}}
{{- /* A Job is immutable, so its name includes a hash of the spec. The servers' labels and annotations are omitted, because changing them would retrain. */ -}}
{{- $spec := include "margrave.trainingJobSpec" (dict "root" . "labels" $training.podLabels "annotations" $training.podAnnotations) -}}
{{- $metadata := include "margrave.metadata" (dict "root" . "suffix" (printf "train-%s" (sha256sum $spec | trunc 8))) -}}
{{- /* `suspend` is mutable, so it is not in the hash. A suspended Job stays so when training.suspend is unset. */ -}}
{{- $existingJob := lookup "batch/v1" "Job" .Release.Namespace (fromYaml $metadata).metadata.name -}}
apiVersion: batch/v1
kind: Job
{{ $metadata }}
spec:
  suspend: {{ or $training.suspend (dig "spec" "suspend" false $existingJob) }}
  {{- $spec | nindent 2 }}
{{- end }}
