apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodegroups.nodegraft.io
spec:
  group: nodegraft.io
  scope: Cluster
  names: {kind: NodeGroup, plural: nodegroups, singular: nodegroup}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Current, type: integer, jsonPath: .status.current}
        - {name: Updating, type: integer, jsonPath: .status.updating}
        - {name: Failed, type: integer, jsonPath: .status.failed}
        - {name: Offline, type: integer, jsonPath: .status.offline}
        - {name: Skipped, type: integer, jsonPath: .status.skipped}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Version, type: string, priority: 1, jsonPath: .spec.version}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          description: What a set of nodegraft's nodes should be. Every node can read it.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeSelector]
              x-kubernetes-validations:
                - message: config.node.labels must not set a label that nodeSelector selects on
                  rule: >-
                    !has(self.config) || !has(self.config.node) || !has(self.config.node.labels) ||
                    ((!has(self.nodeSelector.matchLabels) ||
                    self.nodeSelector.matchLabels.all(key, !(key in self.config.node.labels))) &&
                    (!has(self.nodeSelector.matchExpressions) ||
                    self.nodeSelector.matchExpressions.all(term, !(term.key in self.config.node.labels))))
              properties:
                # Unknown keys are kept here and under config, so that they are refused and not dropped.
                nodeSelector:
                  description: A label selector. An empty one selects every node that runs nodegraft.
                  type: object
                  x-kubernetes-map-type: atomic
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    matchLabels:
                      type: object
                      maxProperties: 100
                      additionalProperties: {type: string, maxLength: 63}
                    matchExpressions:
                      type: array
                      maxItems: 100
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - message: In and NotIn need values, and Exists and DoesNotExist take none
                            rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                        properties:
                          key: {type: string, minLength: 1, maxLength: 317}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string, maxLength: 63}}
                config:
                  description: Settings that are laid under each node's own file. Never put a secret here.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    node:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        labels:
                          type: object
                          maxProperties: 100
                          additionalProperties:
                            type: string
                            maxLength: 63
                            pattern: "^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$"
                          x-kubernetes-validations:
                            - message: a group cannot set a node's host name or pool
                              rule: "!('kubernetes.io/hostname' in self) && !('karpenter.sh/nodepool' in self)"
                    kubelet:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        config: {type: object, x-kubernetes-preserve-unknown-fields: true}
                        flags: {type: array, items: {type: string}}
                    containerd:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        config: {type: string, description: TOML.}
                        registries: {x-kubernetes-preserve-unknown-fields: true}
                    firewall:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        allow: {type: array, items: {type: object, x-kubernetes-preserve-unknown-fields: true}}
                        podMetadata: {type: string, enum: [allow, deny]}
                    repair:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        mode: {type: string, enum: [auto, report, disabled]}
                    autonomy:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        enabled: {type: boolean}
                        holdPodsFor: {type: string}
                    metrics:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        listen: {x-kubernetes-preserve-unknown-fields: true}
                version:
                  description: Of Kubernetes, like "1.34" or "1.34.3". A kubelet is never downgraded.
                  type: string
                  pattern: '^v?1\.[0-9]{1,3}(\.[0-9]{1,3})?$'
                agent:
                  description: The nodegraft to run, as a package version or as a binary for each architecture.
                  type: object
                  x-kubernetes-validations:
                    - message: give either version, or a binary under amd64 or arm64
                      rule: has(self.version) != (has(self.amd64) || has(self.arm64))
                  properties:
                    version: {type: string, pattern: '^[0-9]+\.[0-9]+\.[0-9]+$'}
                    amd64:
                      type: object
                      required: [url, sha256]
                      properties:
                        url: {type: string, maxLength: 2048, pattern: '^https?://[^/@\s]+/\S*$'}
                        sha256: {type: string, pattern: "^[0-9a-f]{64}$"}
                    arm64:
                      type: object
                      required: [url, sha256]
                      properties:
                        url: {type: string, maxLength: 2048, pattern: '^https?://[^/@\s]+/\S*$'}
                        sha256: {type: string, pattern: "^[0-9a-f]{64}$"}
                reboot:
                  description: IfNeeded reboots for a newer kernel, the system's own flag or a GPU driver.
                  type: string
                  enum: [Never, IfNeeded]
                  default: Never
                disruption:
                  type: object
                  default: {}
                  properties:
                    budgets:
                      description: How many nodes may be unavailable at once. The lowest active budget holds.
                      type: array
                      minItems: 1
                      maxItems: 50
                      default: [{nodes: 10%}]
                      items:
                        type: object
                        required: [nodes]
                        x-kubernetes-validations:
                          - message: schedule and duration go together
                            rule: has(self.schedule) == has(self.duration)
                        properties:
                          nodes:
                            description: A number, or a percentage that is rounded up.
                            type: string
                            default: 10%
                            pattern: "^((100|[0-9]{1,2})%|[0-9]{1,9})$"
                          schedule:
                            description: When the budget becomes active, in cron's syntax and in UTC.
                            type: string
                            maxLength: 256
                            pattern: '^\s*(@(annually|yearly|monthly|weekly|daily|midnight|hourly)|[0-9*?]\S*(\s+\S+){4})\s*$'
                          duration:
                            description: How long it stays active, in hours and minutes.
                            type: string
                            pattern: "^([0-9]{1,5}h([0-9]{1,7}m)?|[0-9]{1,7}m)(0s)?$"
                          reasons:
                            description: A rollout is Drifted. A budget without reasons applies to it too.
                            type: array
                            minItems: 1
                            x-kubernetes-list-type: set
                            items: {type: string, enum: [Underutilized, Empty, Drifted]}
                terminationGracePeriod:
                  description: After this long a drain deletes the pods that still hold it back. Unset, it never does.
                  type: string
                  minLength: 2
                  pattern: "^([0-9]{1,5}h)?([0-9]{1,7}m)?([0-9]{1,9}s)?$"
                drain:
                  type: object
                  properties:
                    deleteEmptyDirData: {type: boolean, default: false}
                    deleteUnmanagedPods: {type: boolean, default: false}
                paused: {type: boolean, description: Start no further node.}
                skipNodes:
                  description: The names or host names of nodes to pass over.
                  type: array
                  maxItems: 1000
                  items: {type: string, minLength: 1, maxLength: 253}
            status:
              type: object
              # Tools that wait for a status then wait for the controller's first.
              default: {observedGeneration: 0}
              properties:
                observedGeneration: {type: integer, format: int64}
                nodes: {type: integer, description: The nodes that the selector matches. The next seven add up to it.}
                current: {type: integer}
                updating: {type: integer}
                pending: {type: integer}
                blocked: {type: integer}
                failed: {type: integer}
                offline: {type: integer}
                skipped: {type: integer}
                provenRevision: {type: string, description: The goal that a first node has reached.}
                provenChanges: {type: array, items: {type: string}}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
                turns:
                  description: The nodes that may change now.
                  type: array
                  items:
                    type: object
                    required: [node, id, revision, startedAt]
                    properties:
                      node: {type: string}
                      id: {type: string}
                      revision: {type: string}
                      startedAt: {type: string, format: date-time}
                      changes: {type: array, items: {type: string}}
                      phase: {type: string}
                      message: {type: string}
                failures:
                  description: Each stops the rollout until the spec is edited.
                  type: array
                  items:
                    type: object
                    required: [node, failedAt, message]
                    properties:
                      node: {type: string}
                      failedAt: {type: string, format: date-time}
                      message: {type: string}
                retries:
                  description: The nodes whose last turn came to nothing, and when each may have another.
                  type: array
                  items:
                    type: object
                    required: [node, reason, attempts, notBefore]
                    properties:
                      node: {type: string}
                      reason: {type: string}
                      attempts: {type: integer}
                      fellShort: {type: boolean, description: It once reported success and was not current.}
                      notBefore: {type: string, format: date-time}
                heldNodes:
                  description: Why nodes are blocked, offline or skipped. It lists at most 50.
                  type: array
                  items:
                    type: object
                    required: [node, reason, message]
                    properties:
                      node: {type: string}
                      reason: {type: string}
                      message: {type: string}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodegraft-node
rules:
  - apiGroups: [nodegraft.io]
    resources: [nodegroups]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodegraft-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodegraft-node}
subjects:
  - {kind: Group, name: "system:nodes", apiGroup: rbac.authorization.k8s.io}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodegraft-controller
rules:
  - apiGroups: [nodegraft.io]
    resources: [nodegroups]
    verbs: [get, list, watch]
  - apiGroups: [nodegraft.io]
    resources: [nodegroups/status]
    verbs: [update]
  # The admission policy nodegraft-controller limits what it may patch.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodegraft-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodegraft-controller}
subjects:
  - {kind: ServiceAccount, name: nodegraft-controller, namespace: nodegraft-system}
  - {kind: ServiceAccount, name: nodegraft-hub, namespace: nodegraft-system}
  - {kind: Group, name: "nodegraft:hubs", apiGroup: rbac.authorization.k8s.io}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodegraft-controller
  namespace: nodegraft-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [nodegraft-controller]
    verbs: [get, update]
  # Kubernetes cannot limit `create` to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodegraft-controller
  namespace: nodegraft-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodegraft-controller}
subjects:
  - {kind: ServiceAccount, name: nodegraft-controller, namespace: nodegraft-system}
---
# The admission policies need Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodegraft-controller
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: controller-or-hub
      expression: >-
        request.userInfo.?username.orValue('') in [
        'system:serviceaccount:nodegraft-system:nodegraft-controller',
        'system:serviceaccount:nodegraft-system:nodegraft-hub'] ||
        'nodegraft:hubs' in request.userInfo.?groups.orValue([])
  variables:
    - name: ownLabels
      expression: >-
        request.userInfo.username == 'system:serviceaccount:nodegraft-system:nodegraft-controller'
        ? [] : ['node-restriction.kubernetes.io/nodepool']
    - {name: request, expression: "'nodegraft.io/upgrade-to'"}
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    - name: requests
      expression: >-
        [variables.oldAnnotations, variables.annotations]
        .filter(all, variables.request in all).map(all, all[variables.request])
  validations:
    - message: nodegraft may not change a Node's spec, finalizers or owners
      reason: Forbidden
      expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName
    - message: nodegraft may not change this label of a Node
      reason: Forbidden
      expression: >-
        [variables.labels, variables.oldLabels].all(side, side.all(key,
        key in variables.ownLabels || variables.labels[?key] == variables.oldLabels[?key]))
    - message: nodegraft may not change this annotation of a Node
      reason: Forbidden
      expression: >-
        [variables.annotations, variables.oldAnnotations].all(side, side.all(key,
        key == variables.request || variables.annotations[?key] == variables.oldAnnotations[?key]))
    - message: nodegraft may only add or remove the notice of a NodeGroup's turn
      reason: Forbidden
      expression: >-
        variables.annotations[?variables.request] == variables.oldAnnotations[?variables.request] ||
        (size(variables.requests) == 1 &&
        variables.requests[0].matches('^[{]"group":"[a-z0-9.-]{1,253}","id":"[a-z0-9]{1,32}"[}]$'))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodegraft-controller
spec:
  policyName: nodegraft-controller
  validationActions: [Deny]
---
# A schema can drop a misspelt key or keep it, but cannot refuse it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodegraft-group-keys
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [nodegraft.io], apiVersions: [v1alpha1], operations: [CREATE, UPDATE], resources: [nodegroups]}
  variables:
    - {name: config, expression: "dyn(object.spec).?config.orValue({})"}
    - name: keys
      expression: >-
        {'node': ['labels'], 'kubelet': ['config', 'flags', 'imageCredentialProvider'],
        'containerd': ['config', 'source', 'registries'], 'firewall': ['allow', 'podMetadata'],
        'repair': ['mode'], 'metrics': ['listen'], 'autonomy': ['enabled', 'holdPodsFor']}
    - name: unknown
      expression: >-
        variables.config.map(block, block in variables.keys
        ? variables.config[block].filter(key, !(key in variables.keys[block])).map(key, block + '.' + key)
        : [block]).filter(found, size(found) > 0)
  validations:
    - message: spec.nodeSelector takes only matchLabels and matchExpressions
      expression: dyn(object.spec.nodeSelector).all(key, key in ['matchLabels', 'matchExpressions'])
    - message: spec.config has a key that a group cannot set
      messageExpression: "'spec.config.' + variables.unknown[0][0] + ' is not a key that a group can set'"
      expression: size(variables.unknown) == 0
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodegraft-group-keys
spec:
  policyName: nodegraft-group-keys
  validationActions: [Deny]
