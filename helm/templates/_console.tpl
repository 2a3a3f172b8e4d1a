{{/* A `kubectl run` command for a pod that mounts the model claim read-write. The servers mount it read-only. */}}
{{- define "margrave.consoleCommand" -}}
{{- $name := printf "%s-console" (include "margrave.fullname" .) -}}
{{- $container := include "margrave.commonContainerSpec" (dict "root" .) | fromYaml -}}
{{- $_ := set $container "name" $name -}}
{{- $_ := set $container "command" (list "margrave") -}}
{{- $_ := set $container "resources" .Values.resources -}}
{{- $_ := set $container "volumeMounts" (list (dict "name" "models" "mountPath" "/models") (dict "name" "tmp" "mountPath" "/tmp")) -}}
{{- $volumes := list (set (include "margrave.modelVolume" . | fromYaml) "name" "models") (dict "name" "tmp" "emptyDir" dict) -}}
{{- $spec := merge (dict "containers" (list $container) "volumes" $volumes)
      (include "margrave.commonPodSpec" (dict "root" .) | fromYaml)
      (include "margrave.affinity" (dict "root" . "affinity" dict) | fromYaml) -}}
kubectl -n {{ .Release.Namespace }} run {{ $name }} --rm -i --restart=Never --image={{ $container.image }} --override-type=strategic --overrides='{{ toJson (dict "spec" $spec) }}'
{{- end }}
