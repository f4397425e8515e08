{{- /*
The CRD is here and not in crds/, which `helm upgrade` ignores. It outlasts `helm uninstall`, or every
NodeGroup would go with it. So do the admission policies, which also limit a hub that has come since.
*/}}
{{- if .Values.manifest.install }}
{{- with lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "nodegraft-controller" }}
{{- if ne (dig "metadata" "labels" "app.kubernetes.io/managed-by" "" .) $.Release.Service }}
{{- fail "this cluster has the hub's manifest, and a hub leads NodeGroups itself; to run the controller beside it, use --set manifest.install=false" }}
{{- end }}
{{- end }}
{{- $kept := list "CustomResourceDefinition" "ValidatingAdmissionPolicy" "ValidatingAdmissionPolicyBinding" }}
{{- range .Files.Get "node-groups.yaml" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $metadata := dict "labels" (include "controller.labels" $ | fromYaml) }}
{{- if has (required "node-groups.yaml is missing or damaged" $object.kind) $kept }}
{{- $_ := set $metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
---
{{ merge $object (dict "metadata" $metadata) | toYaml }}
{{- end }}
{{- end }}
