apiVersion: v2
name: nodegraft-controller
description: Leads nodegraft's NodeGroups in a cluster that has no hub
type: application
# packaging/chart sets both to the binary's version.
version: 0.0.0
appVersion: 0.0.0
# For the admission policies. The suffix admits versions such as EKS's.
kubeVersion: ">=1.30.0-0"
annotations:
  licenses: Apache-2.0
