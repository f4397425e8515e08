variable "cluster_name" {
  description = "An IPv4 EKS cluster in the provider's region, with access entries switched on."
  type        = string
}

variable "name" {
  description = "The start of the names of the roles and other resources, by default nodegraft-REGION-CLUSTER. Roles and groups that exist keep theirs."
  type        = string
  default     = null
}

variable "ca_certificate" {
  description = "Your CA in PEM, for IAM Roles Anywhere. Without one, an SSM activation is made."
  type        = string
  default     = null
}

variable "registrations" {
  description = "How many machines the activation may register."
  type        = number
  default     = 10
}

variable "activation_expires" {
  description = "When the activation ends, in RFC 3339 and within 30 days. AWS's default is a day."
  type        = string
  default     = null
}

variable "hubs" {
  description = "The overlay's two hubs. Without this, nodes need a routed network."
  type = object({
    binary          = object({ url = string, sha256 = string })
    ami             = string
    instance_type   = optional(string, "c6i.large")
    subnet_ids      = list(string)
    route_table_ids = optional(list(string))
    node_cidr       = string
    pod_cidr        = string
    site_cidrs      = optional(list(string), ["0.0.0.0/0"])
    open_dns        = optional(bool, true)
    passthrough     = optional(bool, false)
    metrics         = optional(bool, false)
  })
  default = null

  validation {
    condition     = try(length(var.hubs.subnet_ids), 1) > 0 && try(length(var.hubs.route_table_ids), 1) > 0
    error_message = "The hubs need at least one public subnet and one route table."
  }
}
