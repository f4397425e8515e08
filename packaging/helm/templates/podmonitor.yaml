{{- if .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- $metadata := include "controller.metadata" . | fromYaml }}
  {{- merge $metadata (dict "labels" .Values.metrics.podMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "controller.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
{{- end }}
