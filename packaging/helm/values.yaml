image:
  # Required: where you have pushed nodegraft-image-VERSION.tar.
  repository: ""
  # The chart's version, if empty.
  tag: ""
  # sha256:..., which is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
# For example [{name: my-registry}].
imagePullSecrets: []

# The NodeGroup CRD, the RBAC rules and the admission policies. Set this to false where
# `nodegraft hub manifest` has installed them.
manifest:
  install: true

# One replica leads, and another takes over when its node is drained or lost.
replicas: 2

# A rollout needs no budget for the controller, which keeps its state in the cluster. Where the
# replicas have only one node to run on, a budget keeps that node from being drained.
podDisruptionBudget:
  enabled: false

resources:
  requests: {cpu: 20m, memory: 128Mi}
  limits: {memory: 512Mi}

metrics:
  # It serves /metrics, which the probes call too.
  port: 9643
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

priorityClassName: system-cluster-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
# If empty, the replicas prefer different zones and nodes.
affinity: {}
topologySpreadConstraints: []

podLabels: {}
podAnnotations: {}
# More variables for the container, as in a Pod.
env: []

# These two meet the Pod Security Standard `restricted`.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
