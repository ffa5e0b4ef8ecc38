# Durations need a unit: 10s, 1m30s, 500ms. docs/settings.md has the whole reference.

# Least time between two writes of the timestamp annotation on one pod, across all replicas.
interval: 10s
# How long a deleted pod keeps serving before its shutdown starts.
drainDelay: 15s
# How long holds and replacements are waited for.
deadline: 75s
# The longest that a pod's own annotations can make it stay.
maxDeadline: 1h
# How often all pods are listed anew. 0 means on events only.
reconcileInterval: 5m
# How often certificates and webhook configurations are checked.
resyncPeriod: 2m
# Which pods get drainDelay. auto: those whose traffic another pod can take over. sleep: all that do not run to completion.
drainBy: auto
# Images that contain /bin/sh, so that a preStop hook which runs no shell can still be delayed. * matches any text, and a
# pattern without a tag matches every tag. Setting it replaces this list.
shellImages: [nginx, httpd, haproxy, php, "*/ingress-nginx/controller", "*/ingress-nginx/controller-chroot"]
# Gives a serving container without a readiness or startup probe a TCP startup probe on its Service's target port.
addStartupProbe: false
# Which of a Deployment's pods wait for a replacement. auto: the last one behind a Service. true: all. false: none.
replaceFirst: auto
# Users that are never refused. These move on after a refusal without counting it.
passThroughUsers: ["*descheduler*", "*vpa-updater*", "*vertical-pod-autoscaler-updater*", "system:vpa-recommender"]
# standalone or kusionstack.
mode: standalone
# How long reviews are still served after SIGTERM.
shutdownDelay: 5s
# error, warn, info or debug.
logLevel: info
# text or json.
logFormat: text

image:
  # A released chart names its own image here. From a checkout, build the Dockerfile and push it.
  repository: gracedelete
  # The chart's appVersion if empty.
  tag: ""
  # Used instead of the tag if set.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
replicaCount: 2

# The container that the annotations gracedelete.io/wait-for and gracedelete.io/notify inject.
sidecar:
  # gracedelete's own image if empty.
  image: ""
  port: 10265
  # Fitted to each pod and its LimitRanges. A Guaranteed pod's sidecar requests the limits.
  resources:
    requests: {cpu: 1m, memory: 8Mi}
    limits: {cpu: 50m, memory: 32Mi}

certificates:
  # How long a self-managed certificate is valid. It is renewed at half of that.
  lifetime: 720h
  # A Secret in the release's namespace with tls.crt, tls.key and ca.crt.
  existingSecret: ""
  certManager:
    enabled: false
    # A self-signed Issuer is created if empty.
    issuerRef: {}

# Never touched, whatever their labels. The release's own namespace is always exempt.
exemptNamespaces: [kube-system]
# Narrows the namespaces that the webhooks see at all.
namespaceSelector: {}

ports:
  # 10250 if null, which private GKE clusters let through. Where the kubelet may have that port, null
  # means another: 10262 under hostNetwork, and otherwise 9443 on EKS, for the sake of Fargate.
  webhook: null
  webhookAdmin: 10263
  controllerAdmin: 10264
  service: 443
hostNetwork: false

resources:
  webhook:
    requests: {cpu: 50m, memory: 16Mi}
    limits: {memory: 256Mi}
  controller:
    requests: {cpu: 50m, memory: 16Mi}
    limits: {memory: 256Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Spreads replicas over nodes if empty.
topologySpreadConstraints: []
commonLabels: {}
podLabels: {}
podAnnotations: {}
# On OpenShift the two IDs are left out unless you change them, as it assigns its own.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

# Makes `helm install` and `helm upgrade` wait until the API server reaches the webhook.
startupCheck: true
# Gives gracedelete's calls their own share of the API server, so that the deletes which wait for
# them cannot starve them.
flowSchema: true

networkPolicy:
  enabled: false
  # Who may reach the webhook port. Empty means anyone, as the control plane is seldom a pod.
  webhookFrom: []
  # Who may reach the metrics ports. Empty means anyone.
  metricsFrom: []
serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
