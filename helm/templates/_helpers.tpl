{{/* A valid Service name of at most 46 characters, so that a job's suffix fits within the 63-character limit. */}}
{{- define "margrave.fullname" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (contains "margrave" $name) }}{{ $name = printf "%s-margrave" $name }}{{ end -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "r%s" $name }}{{ end -}}
{{- if gt (len $name) 46 -}}
{{- $name = printf "%s-%s" (trunc 39 $name | trimAll "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{- define "margrave.releaseLabels" -}}
app.kubernetes.io/name: margrave
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "margrave.serverLabels" -}}
{{ include "margrave.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "margrave.labels" -}}
{{ include "margrave.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Object metadata. Arguments: root and, optionally, suffix, labels and annotations. */}}
{{- define "margrave.metadata" -}}
metadata:
  name: {{ include "margrave.fullname" .root }}{{ with .suffix }}-{{ . }}{{ end }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- merge (include "margrave.labels" .root | fromYaml) (.labels | default dict) (.root.Values.commonLabels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{/* The name of the models' PersistentVolumeClaim, or empty if there is none. */}}
{{- define "margrave.claimName" -}}
{{- if .Values.model.createClaim }}{{ include "margrave.fullname" . }}-models
{{- else }}{{ .Values.model.existingClaim }}
{{- end }}
{{- end }}

{{/* The models' volume source; empty for the demo and for a bucket. */}}
{{- define "margrave.modelVolume" -}}
{{- if include "margrave.claimName" . -}}
persistentVolumeClaim:
  claimName: {{ include "margrave.claimName" . | quote }}
{{- else if .Values.model.existingSecret -}}
secret:
  secretName: {{ .Values.model.existingSecret | quote }}
{{- else if .Values.model.initContainer -}}
emptyDir: {}
{{- end }}
{{- end }}

{{/* The directory or URL of the model store; empty for the demo. */}}
{{- define "margrave.storeLocation" -}}
{{- if include "margrave.modelVolume" . }}/models
{{- else }}{{ .Values.model.store | default "" | trimSuffix "/" }}
{{- end }}
{{- end }}

{{/* A Kubernetes quantity, such as 1280Mi or 500m, as a plain number. */}}
{{- define "margrave.parseQuantity" -}}
{{- $units := dict "" 1 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[a-zA-Z]*$" (toString .) -}}
{{ mulf (toString . | trimSuffix $unit | float64) (get $units $unit) }}
{{- end }}

{{/* PromQL label matchers for this release's series, as labeled by the Prometheus operator. */}}
{{- define "margrave.seriesSelector" -}}
namespace="{{ .Release.Namespace }}", job="{{ include "margrave.fullname" . }}"
{{- end }}

{{/* Label matchers for the scoring routes. Probes and scrapes would bias latencies and error rates. */}}
{{- define "margrave.scoringSeriesSelector" -}}
{{ include "margrave.seriesSelector" . }}, route=~".*[/:](predict|decision|infer|explain)"
{{- end }}

{{/* A value as a quoted string. Helm parses numbers as floats, so `quote` alone would print 1000000 as 1e+06. */}}
{{- define "margrave.quoteValue" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
