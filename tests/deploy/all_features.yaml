# Every option of the chart that can be enabled together.
image:
  repository: registry.example.com/margrave
  digest: sha256:0000000000000000000000000000000000000000000000000000000000000000
  pullSecrets: [registry]
servingImage: {repository: registry.example.com/margrave-serving, tag: "7"}
model:
  createClaim: true
  storageClass: standard
  accessMode: ReadWriteOnce
apiKey:
  existingSecret: key
  key: api.key
server:
  port: 9000
  drainDelay: 1.5
  accessLog: true
  maxRows: 1000000
resources:
  limits: {cpu: 1500m}
service:
  port: 8080
  annotations: {example.com/team: risk}
autoscaling: {enabled: true}
podDisruptionBudget: {enabled: true, maxUnavailable: 25%}
ingress:
  enabled: true
  className: traefik
  host: churn.example.com
  tlsSecret: churn-tls
  annotations: {example.com/team: risk}
networkPolicy:
  enabled: true
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress:
    - ports: [{port: 53, protocol: UDP}]
serviceMonitor:
  enabled: true
  labels: {release: prometheus}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
training:
  enabled: true
  data: /data/churn.csv
  output: churn.margrave
  args: [--target, species, --probability, -C, 10]
  publish: {test: /export/churn.csv, minScore: 0.5, maxDrop: 0.05, args: [--separator, ","]}
  extraVolumeMounts: [{name: export, mountPath: /export}]
  envFrom: [{secretRef: {name: settings}}]
  podLabels: {stage: training}
  podAnnotations: {example.com/stage: training}
  serviceAccountName: default
  initContainer:
    image: registry.example.com/exporter:1
    command: [cp, /export/churn.csv, /data/churn.csv]
    volumeMounts: [{name: export, mountPath: /export}]
  schedule: 0 3 * * *
  timeZone: Europe/Vienna
  extraEnv: [{name: TZ, value: UTC}]
  nodeSelector: {pool: serving, memory: large}
  tolerations: [{key: batch, operator: Exists}]
serviceAccountName: default
priorityClassName: system-cluster-critical
commonLabels: {cost-centre: a1}
podLabels: {team: risk}
podAnnotations: {example.com/team: risk}
nodeSelector: {pool: serving}
tolerations: [{key: serving, operator: Exists}]
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        preference:
          matchExpressions: [{key: example.com/avx512, operator: Exists}]
extraEnv: [{name: TZ, value: UTC}]
envFrom: [{secretRef: {name: settings}}]
extraVolumes: [{name: export, configMap: {name: export}}, {name: logs, emptyDir: {}}]
extraVolumeMounts: [{name: logs, mountPath: /logs}]
sidecars:
  - {name: shipper, image: registry.example.com/shipper:1, volumeMounts: [{name: logs, mountPath: /logs}]}
