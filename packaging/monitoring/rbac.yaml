# What the discovery in prometheus.yaml needs. Change both subjects to your Prometheus's service account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodegraft-prometheus
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodegraft-prometheus
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodegraft-prometheus}
subjects:
  - {kind: ServiceAccount, name: prometheus, namespace: monitoring}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodegraft-prometheus
  namespace: nodegraft-system
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodegraft-prometheus
  namespace: nodegraft-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodegraft-prometheus}
subjects:
  - {kind: ServiceAccount, name: prometheus, namespace: monitoring}
