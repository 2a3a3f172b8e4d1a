# By default, the chart serves the demo model. docs/deploying.md has worked examples.

image:
  repository: margrave
  # Defaults to the chart's appVersion.
  tag: ""
  # sha256:..., instead of a tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The Dockerfile's smaller target, `serving`, for the servers. Training always uses `image`.
servingImage:
  repository: ""
  # Defaults to image.tag.
  tag: ""
  digest: ""

# Set at most one of store, existingClaim, createClaim, existingSecret and initContainer.
# Every *.margrave file there is served, and reloaded when it changes. All but store are mounted at /models.
model:
  # An s3://, gs:// or az:// URL. Credentials come from envFrom or the service account.
  store: ""
  existingClaim: ""
  # The claim is kept when the release is uninstalled.
  createClaim: false
  size: 1Gi
  storageClass: ""
  # Applies to existingClaim and createClaim. ReadWriteOnce keeps the servers and the training job on one node.
  accessMode: ReadWriteMany
  # For models under 1 MiB. Its keys are the file names.
  existingSecret: ""
  # A container (image, command, env, ...) that writes into /models.
  initContainer: {}
  # Serve only this file. Pods are not ready until it exists.
  file: ""

apiKey:
  # Enables bearer authentication.
  existingSecret: ""
  key: api-key
  # Allow an Ingress, NodePort or LoadBalancer without a key, as when a gateway authenticates.
  allowAnonymous: false

# Options of `margrave serve`, in camel case: accessLog, maxRows, maxBodyMb, threads and so on.
# threads defaults to the CPU limit or else the request, rounded up.
server:
  # "::" on an IPv6 or dual-stack cluster.
  host: 0.0.0.0
  port: 8000
  # Seconds to keep serving after SIGTERM, while load balancers deregister the pod.
  drainDelay: 10
  shutdownTimeout: 25
  maxMemoryMb: 512

# Ignored with autoscaling.
replicaCount: 2

# Allow 250 MB, plus server.maxMemoryMb, plus 8 times the model files to cover a reload.
# A limit under 250Mi plus server.maxMemoryMb is rejected.
# There is no CPU limit, because throttling increases tail latency.
resources:
  requests:
    cpu: 500m
    memory: 512Mi
  limits:
    memory: 1280Mi

# Seconds a pod may take to load its models and, on a CPU without precompiled code, to compile.
startupTimeout: 180

service:
  type: ClusterIP
  port: 80
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # A percentage of resources.requests.cpu, or of one core if that is less: small requests use no more than one.
  targetCPUUtilizationPercentage: 70
  # Overrides the percentage with a CPU target per pod, such as 2800m if large batches use four cores.
  targetCPU: ""

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: false
  # Allowed ingress peers, besides `helm test`. Empty allows the release's namespace.
  # With an Ingress or a ServiceMonitor, list the controller and Prometheus here.
  from: []
  # Egress rules. Empty allows none, or all if model.store or model.initContainer is set.
  egress: []

serviceMonitor:
  enabled: false
  interval: 30s
  # The labels that your Prometheus's serviceMonitorSelector matches.
  labels: {}

# Needs the ServiceMonitor.
prometheusRule:
  enabled: false
  labels: {}
  maxP99Seconds: 0.25
  # Alert thresholds, as fractions: of 5xx responses, of 4xx responses, and of out-of-support rows.
  maxErrorShare: 0.01
  maxClientErrorShare: 0.1
  maxFarRowShare: 0.2
  # Alert threshold for margrave_feature_drift and margrave_decision_drift.
  maxDrift: 0.1

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# Runs `margrave COMMAND DATA -o OUTPUT ARGS...`, and then `margrave publish`. Needs model.store or a model claim.
training:
  enabled: false
  # train or tune.
  command: train
  # A path, such as /data/churn.csv, or an s3://, gs:// or az:// URL.
  data: ""
  # The model's file name, such as churn.margrave.
  output: ""
  args: []
  # Options of `margrave publish`. A rejected model fails the job, which is not retried.
  publish:
    # Test data on which to score the candidate and the live model: a path or a URL.
    test: ""
    minScore: null
    maxDrop: null
    # Skips every check, in every run, until it is unset.
    force: false
    # Extra arguments, such as the test file's --separator.
    args: []
  # Mounted read-only at /data.
  dataClaim: ""
  # Or a container that writes into /data.
  initContainer: {}
  # A cron expression adds a CronJob.
  schedule: ""
  timeZone: ""
  # Suspends the CronJob and the runOnChange job. Unsetting it starts no missed run.
  suspend: false
  # Run at install, and whenever an upgrade changes the job.
  runOnChange: true
  backoffLimit: 2
  activeDeadlineSeconds: 21600
  resources:
    requests:
      cpu: 1
      memory: 2Gi
    limits:
      memory: 4Gi
  extraEnv: []
  envFrom: []
  # Mounts of extraVolumes.
  extraVolumeMounts: []
  # Scheduled jobs also get the top-level podLabels and podAnnotations. The runOnChange job does not,
  # because changing them would retrain.
  podLabels: {}
  podAnnotations: {}
  # These override the top-level values when set.
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []

# These two meet the `restricted` pod security standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# An existing ServiceAccount, such as one with read access to a bucket.
serviceAccountName: ""
priorityClassName: ""
# Added to every object of the release, and to the pods that get podLabels.
commonLabels: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
# Empty spreads the servers over nodes and zones where it can.
topologySpreadConstraints: []
extraEnv: []
# Secrets and ConfigMaps with environment variables for the server.
envFrom: []
# Volumes that the server, sidecars, init containers and training job can mount.
extraVolumes: []
# The server container's mounts of extraVolumes.
extraVolumeMounts: []
# Additional containers in each server pod. They get securityContext unless they override it.
sidecars: []
fullnameOverride: ""
