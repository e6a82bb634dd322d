# s3://bucket/prefix, gs://bucket/prefix or az://container/prefix. One run, one prefix.
destination: ""

# Where the trainer saves: volume.mountPath, or better a directory below it. The trainer gets it as $RUN_DIR.
runDir: /data/run

volume:
  mountPath: /data
  # Any volume source, such as {persistentVolumeClaim: {claimName: runs}}. With none, an emptyDir.
  source: {}

# Over 1, an Indexed Job with one pod for each node.
nodes: 1

# Built from the project's Dockerfile.
image:
  repository: ckptsync
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

trainer:
  # With no image and no command, a toy trainer from ckptsync's own image.
  image: ""
  command: []
  args: []
  env: []
  envFrom: []
  resources: {}
  volumeMounts: []
  # The time that the trainer needs after SIGTERM, for a last save.
  stopSeconds: 60
  securityContext:
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]

# The time for the last uploads, once the trainer has exited. The pod ends sooner if they do.
drainSeconds: 300

# ckptsync's options by their flags' names, such as {keep-last: 5, bwlimit: 100M, exclude: ["*.tmp"]}.
options: {}

# For ckptsync's containers: an endpoint, a region, a proxy, a CA bundle.
env: []
volumeMounts: []
resources:
  requests:
    cpu: 500m
    memory: 256Mi
  limits:
    memory: 1Gi
metricsPort: 9753

credentials:
  # A Secret whose keys become environment variables, such as AWS_ACCESS_KEY_ID or AZURE_STORAGE_CONNECTION_STRING.
  secret: ""
  aws:
    roleArn: "" # IRSA. EKS Pod Identity needs nothing here.
  gcp:
    serviceAccount: "" # Workload Identity, acting as this Google service account.
    keySecret: "" # Or a Secret that holds key.json.
  azure:
    storageAccount: ""
    clientId: "" # Workload Identity.
    tenantId: ""

serviceAccount:
  create: true
  name: "" # The release's name.
  annotations: {}

job:
  # Off for a release that only holds injection or monitoring, and when another chart includes the templates.
  enabled: true
  # Retries for each node. Preemptions do not count.
  backoffLimit: 6
  labels: {}
  # Further fields of the Job's spec, such as suspend or ttlSecondsAfterFinished.
  spec: {}

pod:
  labels: {}
  annotations: {}
  # ckptsync runs as the trainer's user, since it must read files of mode 0600.
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    # Otherwise each new pod walks the whole volume and changes the modes of checkpoints that are already stored.
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile:
      type: RuntimeDefault
  volumes: []
  # These start before ckptsync and stop after it: the place for a proxy that it needs.
  initContainers: []
  # Further fields of the pod's spec, such as nodeSelector, tolerations or priorityClassName.
  spec: {}

# Adds ckptsync to pods that carry the annotations ckptsync/run-dir and ckptsync/destination. One release in a cluster.
injection:
  enabled: false
  namespaceSelector:
    matchExpressions:
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}

# Scrapes this release's Job or, with job.enabled off, every ckptsync in the cluster.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  # By alert, such as {CkptsyncNoCommit: {above: 14400, for: 10m, severity: critical}, CkptsyncSkipping: {enabled: false}}.
  overrides: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
