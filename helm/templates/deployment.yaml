{{- $server := .Values.server -}}
{{- $modelVolume := include "margrave.modelVolume" . -}}
{{- $store := include "margrave.storeLocation" . -}}
{{- with dig "limits" "memory" "" (.Values.resources | default dict) -}}
{{- $requiredMi := addf 250 ($server.maxMemoryMb | default 512) | ceil -}}
{{- if lt (include "margrave.parseQuantity" . | float64) (mulf $requiredMi 1048576) -}}
{{- fail (printf "resources.limits.memory is %v, and the server needs %.0fMi excluding models: 250Mi plus server.maxMemoryMb. Raise the limit, or lower server.maxMemoryMb." . $requiredMi) -}}
{{- end -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "margrave.metadata" (dict "root" .) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add 420 (int .Values.startupTimeout) }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 25%
  selector:
    matchLabels:
      {{- include "margrave.serverLabels" . | nindent 6 }}
  template:
    metadata:
      {{- include "margrave.podMetadata" (dict "root" . "component" "server" "labels" (include "margrave.podLabels" . | fromYaml) "annotations" .Values.podAnnotations) | nindent 6 }}
    spec:
      {{- include "margrave.commonPodSpec" (dict "root" .) | nindent 6 }}
      {{- include "margrave.affinity" (dict "root" . "affinity" .Values.affinity) | nindent 6 }}
      terminationGracePeriodSeconds: {{ addf $server.drainDelay $server.shutdownTimeout 5 | ceil | int }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "margrave.serverLabels" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      {{- with .Values.model.initContainer }}
      initContainers:
        {{- include "margrave.initContainer" (dict "root" $ "container" . "volume" "models" "resources" $.Values.resources) | nindent 8 }}
      {{- end }}
      containers:
        - name: server
          {{- include "margrave.commonContainerSpec" (dict "root" . "serving" $store) | nindent 10 }}
          command: [margrave]
          {{- if $store }}
          args: [serve, {{ list $store .Values.model.file | compact | join "/" | quote }}]
          {{- else }}
          args: [demo]
          {{- end }}
          env:
            {{- range $option, $value := $server }}
            - name: MARGRAVE_{{ snakecase $option | upper }}
              value: {{ include "margrave.quoteValue" $value }}
            {{- end }}
            {{- if not $server.threads }}
            {{- include "margrave.threadEnv" (dict "names" (list "MARGRAVE_THREADS") "resources" .Values.resources) | trim | nindent 12 }}
            {{- end }}
            {{- include "margrave.threadEnv" (dict "names" (list "OMP_NUM_THREADS") "resources" .Values.resources) | trim | nindent 12 }}
            {{- include "margrave.apiKeyEnv" . | nindent 12 }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ int $server.port }}}
          {{- /* Not /readyz: a pod that waits for its first model must not be restarted. */}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: {{ int .Values.startupTimeout }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $modelVolume }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- range .Values.sidecars }}
        {{- mergeOverwrite (dict "securityContext" (deepCopy $.Values.securityContext)) (deepCopy .) | list | toYaml | nindent 8 }}
        {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $modelVolume }}
        - name: models
          {{- . | nindent 10 }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
