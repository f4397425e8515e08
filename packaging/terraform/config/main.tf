# Renders a NodeConfig, for the user-data and ssh-node modules.

terraform {
  required_version = ">= 1.4"
}

variable "cluster" {
  description = "The EKS cluster's name and AWS region."
  type        = object({ name = string, region = string })
}

variable "activation" {
  description = "An SSM activation. Give this or roles_anywhere."
  type        = object({ id = string, code = string })
  default     = null
  sensitive   = true
}

variable "roles_anywhere" {
  description = "The keys of spec.hybrid.iamRolesAnywhere, such as nodeName and trustAnchorArn."
  type        = map(string)
  default     = null
}

variable "hubs" {
  description = "Each hub as HOST:PORT. With none, the node is on a routed network."
  type        = list(string)
  default     = []
}

variable "region" {
  description = "The machine's location, for the label topology.kubernetes.io/region."
  type        = string
  default     = null
}

variable "zone" {
  description = "The value of the label topology.kubernetes.io/zone."
  type        = string
  default     = null
}

variable "labels" {
  description = "The node's labels."
  type        = map(string)
  default     = {}
}

variable "taints" {
  description = "Each as KEY=VALUE:EFFECT."
  type        = list(string)
  default     = []
}

variable "install_nvidia_drivers" {
  description = "Install NVIDIA's driver and toolkit, and offer the GPUs to pods."
  type        = bool
  default     = false
}

variable "proxy" {
  description = "The keys of spec.proxy."
  type        = object({ https = optional(string), http = optional(string), noProxy = optional(list(string)), caFile = optional(string) })
  default     = null
  sensitive   = true
}

locals {
  ssm = var.activation == null ? null : {
    activationId   = var.activation.id
    activationCode = var.activation.code
  }
}

output "text" {
  description = "The configuration. nodegraft takes a null for a key that is left out."
  sensitive   = true
  value = yamlencode({
    apiVersion = "node.eks.aws/v1alpha1"
    kind       = "NodeConfig"
    spec = {
      cluster = var.cluster
      hybrid  = { ssm = local.ssm, iamRolesAnywhere = var.roles_anywhere }
      node    = { region = var.region, zone = var.zone, labels = var.labels, taints = var.taints }
      nvidia  = var.install_nvidia_drivers ? { install = true } : null
      proxy   = var.proxy
      overlay = length(var.hubs) == 0 ? null : { hub = var.hubs }
    }
  })

  precondition {
    condition     = (var.activation == null) != (var.roles_anywhere == null)
    error_message = "Give exactly one of activation and roles_anywhere."
  }
}
