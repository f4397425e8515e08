apiVersion: v1
kind: Namespace
metadata:
  name: nodegraft-system
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: overlaypeers.nodegraft.io
spec:
  group: nodegraft.io
  scope: Cluster
  names: {kind: OverlayPeer, plural: overlaypeers, singular: overlaypeer}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Address, type: string, jsonPath: .spec.address}
        - {name: Pods, type: string, jsonPath: .spec.podRange}
        - {name: Revoked, type: boolean, jsonPath: .spec.revoked}
      schema:
        openAPIV3Schema:
          description: A node or a hub in the overlay. It has the node's name.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [role]
              x-kubernetes-preserve-unknown-fields: true
              properties:
                role: {type: string, enum: [node, hub]}
                key: {type: string, pattern: "^[0-9a-f]{64}$", description: The WireGuard public key.}
                tlsKey: {type: string, description: The SHA-256 of the public key that it connects with.}
                retiredKey: {type: string, description: The tlsKey of a machine that was removed.}
                address: {type: string, format: ipv4}
                podRange: {type: string, format: cidr}
                pool: {type: string}
                advertise: {type: string, description: Where nodes dial this hub.}
                interfaces: {type: array, items: {type: string}, description: This hub's interfaces in EC2.}
                revoked: {type: boolean}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: overlayclaims.nodegraft.io
spec:
  group: nodegraft.io
  scope: Cluster
  names: {kind: OverlayClaim, plural: overlayclaims, singular: overlayclaim}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Owner, type: string, jsonPath: .spec.owner}
        - {name: Freed, type: string, jsonPath: .spec.freedAt}
      schema:
        openAPIV3Schema:
          description: Reserves the CIDR or the key that it is named after.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [owner]
              properties:
                owner: {type: string}
                freedAt: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: overlaypools.nodegraft.io
spec:
  group: nodegraft.io
  scope: Cluster
  names: {kind: OverlayPool, plural: overlaypools, singular: overlaypool}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: What each node of the pool of this name counts against its limits.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                nodes:
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      cpuMillis: {type: integer}
                      memoryBytes: {type: integer}
                      promisedUntil: {type: string, format: date-time}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nodegraft-hub
  namespace: nodegraft-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodegraft-hub
rules:
  - apiGroups: [nodegraft.io]
    resources: [overlaypeers]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [nodegraft.io]
    resources: [overlayclaims]
    verbs: [get, list, create, update, delete]
  - apiGroups: [nodegraft.io]
    resources: [overlaypools]
    verbs: [get, create, update]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [get, list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval, certificatesigningrequests/status]
    verbs: [patch]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [nodegraft.io/overlay]
    verbs: [approve, sign]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  # To delete a Node that registers under a revoked name.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [watch, delete]
  # To label the Nodes that a pool's `allow` has admitted.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  # Its UID tells this cluster from an earlier one at the same address.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  # To compile each node's NetworkPolicy rules.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [watch]
  - apiGroups: [""]
    resources: [namespaces, pods]
    verbs: [list, watch]
  # To tell the nodes with autonomy of the cluster's Services.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodegraft-hub
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodegraft-hub}
subjects:
  - {kind: ServiceAccount, name: nodegraft-hub, namespace: nodegraft-system}
  - {kind: Group, name: "nodegraft:hubs", apiGroup: rbac.authorization.k8s.io}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodegraft-hub
  namespace: nodegraft-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [nodegraft-overlay-ca]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nodegraft-overlay-backup]
    verbs: [get, update]
  # Kubernetes cannot limit `create` to one name.
  - apiGroups: [""]
    resources: [secrets, configmaps]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodegraft-hub
  namespace: nodegraft-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodegraft-hub}
subjects:
  - {kind: ServiceAccount, name: nodegraft-hub, namespace: nodegraft-system}
  - {kind: Group, name: "nodegraft:hubs", apiGroup: rbac.authorization.k8s.io}
