terraform {
  required_version = ">= 1.7"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 6.10"
    }
  }
}

data "aws_eks_cluster" "this" {
  name = var.cluster_name

  lifecycle {
    postcondition {
      condition     = !contains(self.access_config[*].authentication_mode, "CONFIG_MAP")
      error_message = "Hybrid nodes need access entries. Change the cluster's authentication mode to API_AND_CONFIG_MAP, which cannot be undone."
    }

    postcondition {
      condition     = !contains(self.kubernetes_network_config[*].ip_family, "ipv6")
      error_message = "EKS takes hybrid nodes only in an IPv4 cluster."
    }
  }
}

check "remote_networks" {
  assert {
    condition     = length(data.aws_eks_cluster.this.remote_network_config) > 0
    error_message = "No node can join until the cluster has remote networks. Set them with `aws eks update-cluster-config --remote-network-config`, and wait for that update."
  }
}

locals {
  # arn:PARTITION:eks:REGION:ACCOUNT:cluster/NAME
  arn       = split(":", data.aws_eks_cluster.this.arn)
  partition = local.arn[1]
  region    = local.arn[3]
  account   = local.arn[4]
  cluster   = { name = var.cluster_name, region = local.region }

  # A role's name is global to the account, and has at most 64 characters.
  full_name = "nodegraft-${local.region}-${var.cluster_name}"
  name = coalesce(var.name, (length(local.full_name) <= 59
    ? local.full_name
    : "${substr(local.full_name, 0, 50)}-${substr(sha256(local.full_name), 0, 8)}"
  ))
}

output "cluster" {
  description = "For the config module."
  value       = local.cluster
}

output "activation" {
  description = "For the config module, unless there is a CA."
  sensitive   = true
  value       = one([for each in aws_ssm_activation.nodes : { id = each.id, code = each.activation_code }])
}

output "roles_anywhere" {
  description = "For the config module, once merged with a nodeName."
  value = one([for each in aws_rolesanywhere_profile.nodes : {
    trustAnchorArn = aws_rolesanywhere_trust_anchor.nodes[0].arn
    profileArn     = each.arn
    roleArn        = aws_iam_role.node.arn
  }])
  depends_on = [aws_iam_role_policy.node, aws_iam_role_policy_attachment.node, aws_eks_access_entry.node]
}

output "hubs" {
  description = "For the config module."
  value       = [for each in aws_eip.hub : "${each.public_ip}:443"]
  depends_on = [
    aws_instance.hub,
    aws_iam_role_policy.hub,
    aws_eks_access_entry.hub,
    aws_vpc_security_group_ingress_rule.dns_from_overlay,
    aws_vpc_security_group_ingress_rule.api_from_hubs,
  ]
}
