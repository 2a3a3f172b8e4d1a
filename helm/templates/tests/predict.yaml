apiVersion: v1
kind: Pod
{{- $pod := include "margrave.podMetadata" (dict "root" . "component" "test" "labels" (include "margrave.podLabels" . | fromYaml)) | fromYaml }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{ include "margrave.metadata" (dict "root" . "suffix" "test" "labels" $pod.labels "annotations" (merge $hook (.Values.podAnnotations | default dict))) }}
spec:
  restartPolicy: Never
  {{- include "margrave.commonPodSpec" (dict "root" .) | nindent 2 }}
  containers:
    - name: test
      {{- include "margrave.commonContainerSpec" (dict "root" . "serving" true) | nindent 6 }}
      command: [python, -c]
      args:
        - |
          {{- .Files.Get "files/smoke.py" | nindent 10 }}
        - http://{{ include "margrave.fullname" . }}:{{ int .Values.service.port }}
      env:
        {{- include "margrave.apiKeyEnv" . | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {cpu: 500m, memory: 256Mi}
