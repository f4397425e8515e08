apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "controller.metadata" . | nindent 2 }}
