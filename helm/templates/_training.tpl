{{/* The fields common to the training and publishing containers. */}}
{{- define "margrave.trainingContainer" -}}
{{- $training := .Values.training -}}
{{ include "margrave.commonContainerSpec" (dict "root" .) }}
command: [margrave]
env:
  {{- $threadVariables := list "NUMBA_NUM_THREADS" "OMP_NUM_THREADS" "POLARS_MAX_THREADS" }}
  {{- include "margrave.threadEnv" (dict "names" $threadVariables "resources" $training.resources) | trim | nindent 2 }}
  {{- with $training.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $training.envFrom }}
envFrom:
  {{- toYaml . | nindent 2 }}
{{- end }}
resources:
  {{- toYaml $training.resources | nindent 2 }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: data, mountPath: /data, readOnly: true}
  {{- if include "margrave.claimName" . }}
  - {name: models, mountPath: /models}
  {{- end }}
  {{- with $training.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The spec of the Job and of the CronJob's jobs. Arguments: root, and the pod's labels and annotations. */}}
{{- define "margrave.trainingJobSpec" -}}
{{- $values := .root.Values -}}
{{- $training := $values.training -}}
{{- $publish := $training.publish | default dict -}}
{{- $candidatePath := printf "/tmp/%s" $training.output -}}
{{- if and $values.model.file (ne $values.model.file $training.output) -}}
{{- fail (printf "training.output is %s and model.file is %s, so the trained model would never be served. Make them equal, or unset model.file." $training.output $values.model.file) -}}
{{- end -}}
{{- $mountPaths := list "/data" -}}
{{- if include "margrave.claimName" .root }}{{ $mountPaths = append $mountPaths "/models" }}{{ end -}}
{{- range $training.extraVolumeMounts }}{{ $mountPaths = append $mountPaths (clean .mountPath) }}{{ end -}}
{{- range $key, $path := dict "training.data" $training.data "training.publish.test" ($publish.test | default "") -}}
{{- $isMounted := not (hasPrefix "/" $path) -}}
{{- range $mountPaths }}{{ $isMounted = or $isMounted (hasPrefix (printf "%s/" .) (printf "%s/" $path)) }}{{ end -}}
{{- if not $isMounted -}}
{{- fail (printf "%s is %s, and the job mounts only %s. Add to training.extraVolumeMounts, or change the path." $key $path (join ", " $mountPaths)) -}}
{{- end -}}
{{- end -}}
backoffLimit: {{ int $training.backoffLimit }}
activeDeadlineSeconds: {{ int $training.activeDeadlineSeconds }}
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions:
        - type: DisruptionTarget
          status: "True"
    {{- /* Do not retry deterministic failures: invalid input (2), no convergence (3) and a rejected model (4). */}}
    - action: FailJob
      onExitCodes: {containerName: publishing, operator: In, values: [2, 4]}
    - action: FailJob
      onExitCodes: {containerName: training, operator: In, values: [2, 3]}
template:
  metadata:
    {{- include "margrave.podMetadata" (dict "root" .root "component" "training" "labels" .labels "annotations" .annotations) | nindent 4 }}
  spec:
    restartPolicy: Never
    {{- include "margrave.commonPodSpec" (set (pick $training "nodeSelector" "tolerations" "serviceAccountName") "root" .root) | nindent 4 }}
    {{- include "margrave.affinity" (dict "root" .root "affinity" dict) | nindent 4 }}
    initContainers:
      {{- with $training.initContainer }}
      {{- include "margrave.initContainer" (dict "root" $.root "container" . "volume" "data" "resources" $training.resources) | nindent 6 }}
      {{- end }}
      - name: training
        {{- include "margrave.trainingContainer" .root | nindent 8 }}
        args:
          {{- range concat (list $training.command $training.data "-o" $candidatePath) ($training.args | default list) }}
          - {{ include "margrave.quoteValue" . }}
          {{- end }}
    containers:
      - name: publishing
        {{- include "margrave.trainingContainer" .root | nindent 8 }}
        args:
          - publish
          - {{ quote $candidatePath }}
          - {{ include "margrave.storeLocation" .root | quote }}
          {{- range $option := list "test" "minScore" "maxDrop" }}
          {{- if not (has (toString (get $publish $option)) (list "" "<nil>")) }}
          - --{{ kebabcase $option }}
          - {{ include "margrave.quoteValue" (get $publish $option) }}
          {{- end }}
          {{- end }}
          {{- if $publish.force }}
          - --force
          {{- end }}
          {{- range $publish.args }}
          - {{ include "margrave.quoteValue" . }}
          {{- end }}
    volumes:
      - {name: tmp, emptyDir: {}}
      {{- with include "margrave.modelVolume" .root }}
      - name: models
        {{- . | nindent 8 }}
      {{- end }}
      - name: data
        {{- with $training.dataClaim }}
        persistentVolumeClaim:
          claimName: {{ quote . }}
          readOnly: true
        {{- else }}
        emptyDir: {}
        {{- end }}
      {{- /* Include only the volumes that the job mounts, so that adding a server volume does not trigger retraining. */}}
      {{- $mounts := concat ($training.extraVolumeMounts | default list) (dig "volumeMounts" list ($training.initContainer | default dict)) }}
      {{- $mountedNames := list }}
      {{- range $mounts }}{{ $mountedNames = append $mountedNames .name }}{{ end }}
      {{- range $values.extraVolumes }}
      {{- if has .name $mountedNames }}
      {{- list . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
