{{- define "controller.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
{{- end }}

{{- define "controller.labels" -}}
{{ include "controller.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* The RBAC rules and the admission policy know the controller by this name and namespace. */}}
{{- define "controller.metadata" -}}
{{- if ne .Release.Namespace "nodegraft-system" }}
{{- fail (printf "the controller cannot run in the namespace %s, because its rights and its Lease are in nodegraft-system; use --namespace nodegraft-system --create-namespace" .Release.Namespace) }}
{{- end -}}
name: nodegraft-controller
namespace: {{ .Release.Namespace }}
labels:
  {{- include "controller.labels" . | nindent 2 }}
{{- end }}

{{- define "controller.image" -}}
{{- $repository := required "image.repository is not set; push nodegraft-image-VERSION.tar to a registry that your nodes can reach, and name it there" .Values.image.repository }}
{{- if .Values.image.digest }}
{{- printf "%s@%s" $repository .Values.image.digest }}
{{- else }}
{{- printf "%s:%s" $repository (default .Chart.AppVersion .Values.image.tag) }}
{{- end }}
{{- end }}
