# The right to patch Pods could change any image. These policies narrow it, so they come first.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodegraft-hold-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [pods]}
  matchConditions:
    - name: hub
      expression: >-
        request.userInfo.?username.orValue('') == 'system:serviceaccount:nodegraft-system:nodegraft-hub' ||
        'nodegraft:hubs' in request.userInfo.?groups.orValue([])
  variables:
    - {name: isEviction, expression: "request.operation == 'DELETE'"}
    - {name: pod, expression: "dyn(variables.isEviction ? oldObject : object)"}
    - {name: labels, expression: "variables.pod.metadata.?labels.orValue({})"}
    - {name: oldLabels, expression: "dyn(oldObject).metadata.?labels.orValue({})"}
    - {name: tolerations, expression: "variables.pod.spec.?tolerations.orValue([])"}
    - {name: oldTolerations, expression: "oldObject.spec.?tolerations.orValue([])"}
  validations:
    - message: the hub may change nothing of a Pod's spec but its tolerations
      reason: Forbidden
      expression: >-
        [variables.pod.spec, dyn(oldObject.spec)].all(side, side.all(key,
        key == 'tolerations' || variables.pod.spec[?key] == dyn(oldObject.spec)[?key]))
    - message: the hub may change nothing of a Pod's metadata but the label nodegraft.io/held
      reason: Forbidden
      expression: >-
        variables.pod.metadata.?annotations == oldObject.metadata.?annotations &&
        variables.pod.metadata.?finalizers == oldObject.metadata.?finalizers &&
        variables.pod.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.pod.metadata.?generateName == oldObject.metadata.?generateName &&
        [variables.labels, variables.oldLabels].all(side, side.all(key,
        key == 'nodegraft.io/held' || variables.labels[?key] == variables.oldLabels[?key]))
    - message: the hub may change only for how long a Pod tolerates an unreachable or unready Node
      reason: Forbidden
      expression: >-
        size(variables.tolerations) == size(variables.oldTolerations) &&
        variables.tolerations.all(one, one in variables.oldTolerations ||
        one.?key.orValue('') in ['node.kubernetes.io/unreachable', 'node.kubernetes.io/not-ready'])
    - message: the hub may touch only a bound Pod with the label nodegraft.io/held
      reason: Forbidden
      expression: >-
        oldObject.spec.?nodeName.orValue('') != '' &&
        ('nodegraft.io/held' in variables.labels || 'nodegraft.io/held' in variables.oldLabels)
    - message: the hub may not delete a Pod by force
      reason: Forbidden
      expression: >-
        !variables.isEviction || dyn(request).options.?gracePeriodSeconds.orValue(1) != 0 ||
        oldObject.spec.?terminationGracePeriodSeconds.orValue(30) == 0
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodegraft-hold-pods
spec:
  policyName: nodegraft-hold-pods
  validationActions: [Deny]
---
# This one is tried with each Node, so the label keeps it away from all other Pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nodegraft-hold-pods-nodes
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: nodegraft.io/held, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE, DELETE], resources: [pods]}
  matchConditions:
    - name: hub-and-own-node
      expression: >-
        (request.userInfo.?username.orValue('') == 'system:serviceaccount:nodegraft-system:nodegraft-hub' ||
        'nodegraft:hubs' in request.userInfo.?groups.orValue([])) &&
        params.metadata.name == oldObject.spec.?nodeName.orValue('')
  variables:
    - name: hasAutonomy
      expression: "'nodegraft.io/hold-pods-for' in params.metadata.?annotations.orValue({})"
    - name: originals
      expression: >-
        oldObject.metadata.?labels[?'nodegraft.io/held'].orValue('').split('_')
        .map(one, 'node.kubernetes.io/' + one)
  validations:
    - message: on a Node without autonomy, the hub may only give a Pod its own tolerations back
      reason: Forbidden
      expression: >-
        variables.hasAutonomy || (request.operation == 'UPDATE' &&
        !('nodegraft.io/held' in object.metadata.?labels.orValue({})) &&
        object.spec.tolerations.all(one, one in oldObject.spec.tolerations ||
        one.key + '.' + string(one.?tolerationSeconds.orValue(-1)) in variables.originals))
    - message: the hub may evict a Pod only from a Node that is unreachable or not ready
      reason: Forbidden
      expression: >-
        request.operation != 'DELETE' || params.spec.?taints.orValue([]).exists(taint,
        taint.effect == 'NoExecute' &&
        taint.key in ['node.kubernetes.io/unreachable', 'node.kubernetes.io/not-ready'])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nodegraft-hold-pods-nodes
spec:
  policyName: nodegraft-hold-pods-nodes
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodegraft-hold-pods
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch, delete]
  # A hub that finds a policy missing gives this role up.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [nodegraft-hold-pods, nodegraft-hold-pods-nodes]
    verbs: [get]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterrolebindings]
    resourceNames: [nodegraft-hold-pods]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodegraft-hold-pods
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodegraft-hold-pods}
subjects:
  - {kind: ServiceAccount, name: nodegraft-hub, namespace: nodegraft-system}
  - {kind: Group, name: "nodegraft:hubs", apiGroup: rbac.authorization.k8s.io}
