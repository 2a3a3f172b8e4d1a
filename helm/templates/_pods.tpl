{{- define "margrave.podLabels" -}}
{{ merge dict (.Values.podLabels | default dict) (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{/* Arguments: root, component, labels and annotations. Omits the version label, so that a chart upgrade alone does not restart or retrain. */}}
{{- define "margrave.podMetadata" -}}
{{- $releaseLabels := include "margrave.releaseLabels" .root | fromYaml -}}
labels:
  {{- merge $releaseLabels (dict "app.kubernetes.io/component" .component) (.labels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The spec fields common to all pods. Arguments: root and, optionally, nodeSelector, tolerations and serviceAccountName. */}}
{{- define "margrave.commonPodSpec" -}}
{{- $values := .root.Values -}}
automountServiceAccountToken: false
{{- /* A Service called margrave would otherwise set MARGRAVE_PORT to a URL. */}}
enableServiceLinks: false
securityContext:
  {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with .serviceAccountName | default $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .nodeSelector | default $values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .tolerations | default $values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The fields common to all containers. Arguments: root and, to select servingImage, serving. */}}
{{- define "margrave.commonContainerSpec" -}}
{{- $image := .root.Values.image -}}
{{- $serving := .root.Values.servingImage | default dict -}}
{{- if and .serving $serving.repository -}}
{{- $image = dict "repository" $serving.repository "tag" ($serving.tag | default $image.tag) "digest" $serving.digest -}}
{{- end -}}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $image.repository (include "margrave.quoteValue" ($image.tag | default .root.Chart.AppVersion) | trimAll "\"") | quote }}
{{- end }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- toYaml .root.Values.securityContext | nindent 2 }}
{{- end }}

{{/* A user's init container, with its output volume mounted and the chart's defaults. Arguments: root, container, volume and resources. */}}
{{- define "margrave.initContainer" -}}
{{- $defaults := dict "name" (printf "fetch-%s" .volume) "securityContext" .root.Values.securityContext -}}
{{- $container := mergeOverwrite (deepCopy $defaults) (deepCopy .container) -}}
{{- $_ := set $container "resources" ($container.resources | default .resources) -}}
{{- $mounts := list (dict "name" .volume "mountPath" (printf "/%s" .volume)) (dict "name" "tmp" "mountPath" "/tmp") -}}
{{- $_ := set $container "volumeMounts" (concat $mounts ($container.volumeMounts | default list)) -}}
{{ list $container | toYaml }}
{{- end }}

{{/* Sets each variable in names to the CPU limit or else the request, rounded up. Otherwise a process without a limit uses the node's CPU count. */}}
{{- define "margrave.threadEnv" -}}
{{- $cpuField := "" -}}
{{- $resources := .resources | default dict -}}
{{- if dig "requests" "cpu" "" $resources }}{{ $cpuField = "requests.cpu" }}{{ end -}}
{{- if dig "limits" "cpu" "" $resources }}{{ $cpuField = "limits.cpu" }}{{ end -}}
{{- if $cpuField -}}
{{- range .names }}
- name: {{ . }}
  valueFrom:
    resourceFieldRef:
      resource: {{ $cpuField }}
      divisor: "1"
{{- end }}
{{- end }}
{{- end }}

{{- define "margrave.apiKeyEnv" -}}
{{- with .Values.apiKey.existingSecret -}}
- name: MARGRAVE_API_KEY
  valueFrom:
    secretKeyRef:
      name: {{ quote . }}
      key: {{ quote $.Values.apiKey.key }}
{{- end }}
{{- end }}

{{/* Arguments: root and affinity. Pods that share a ReadWriteOnce claim must run on the same node. */}}
{{- define "margrave.affinity" -}}
{{- $affinity := .affinity | default dict | deepCopy -}}
{{- if and (include "margrave.claimName" .root) (eq .root.Values.model.accessMode "ReadWriteOnce") -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $release := dict "matchLabels" (include "margrave.releaseLabels" .root | fromYaml) -}}
{{- $terms := append (dig "podAffinity" $required list $affinity) (dict "labelSelector" $release "topologyKey" "kubernetes.io/hostname") -}}
{{- $affinity = mergeOverwrite $affinity (dict "podAffinity" (dict $required $terms)) -}}
{{- end -}}
{{- with $affinity -}}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
