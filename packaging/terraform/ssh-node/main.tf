# Joins a machine with `nodegraft add`, and uninstalls it at `destroy`.

terraform {
  required_version = ">= 1.4"
}

variable "config" {
  description = "The text of a NodeConfig, such as the config module's."
  type        = string
  sensitive   = true
}

variable "host" {
  description = "The machine, as [USER@]HOST[:PORT]."
  type        = string
}

variable "ssh_key" {
  description = "The path of a private key. Without one, ssh's agent and configuration apply."
  type        = string
  default     = ""
}

variable "accept_new_host_keys" {
  description = "Trust a host key that known_hosts lacks, without verification. A changed key is still refused."
  type        = bool
  default     = false
}

variable "delete_emptydir_data" {
  description = "Let the drain at destroy evict pods that have emptyDir data."
  type        = bool
  default     = false
}

variable "delete_unmanaged_pods" {
  description = "Let the drain at destroy evict pods that have no controller."
  type        = bool
  default     = false
}

variable "nodegraft" {
  description = "The nodegraft binary on the machine where Terraform runs."
  type        = string
  default     = "nodegraft"
}

locals {
  # Values reach the shell as variables, so they stay text.
  ssh = {
    NODEGRAFT           = var.nodegraft
    NODE_HOST           = var.host
    NODE_KEY            = var.ssh_key
    NODE_NEW_HOST_KEYS  = var.accept_new_host_keys ? "yes" : ""
    NODE_EMPTYDIR_DATA  = var.delete_emptydir_data ? "yes" : ""
    NODE_UNMANAGED_PODS = var.delete_unmanaged_pods ? "yes" : ""
  }
  # Terraform would hide every error of a command that is given a sensitive value. It prints no
  # variable, and nodegraft prints no secret.
  ssh_with_config = merge(local.ssh, { NODE_CONFIG = nonsensitive(var.config) })
  add             = <<-END
    config=$NODE_CONFIG
    unset NODE_CONFIG
    printf %s "$config" | "$NODEGRAFT" add -c - "--host=$NODE_HOST" $${NODE_KEY:+"--ssh-key=$NODE_KEY"} \
      $${NODE_NEW_HOST_KEYS:+--accept-new-host-keys}
  END
}

# Only another machine replaces this: not another user, and not a changed configuration. If the join
# fails it is tainted, so a mistyped host is never uninstalled. Because it uses the configuration, it
# is destroyed before the roles and hubs that the drain needs.
resource "terraform_data" "node" {
  input            = local.ssh
  triggers_replace = trimsuffix(regex("[^@]*$", var.host), ":22")

  provisioner "local-exec" {
    environment = local.ssh_with_config
    command     = local.add
  }

  provisioner "local-exec" {
    when        = destroy
    environment = self.input
    command     = <<-END
      "$NODEGRAFT" remove --drain "--host=$NODE_HOST" $${NODE_KEY:+"--ssh-key=$NODE_KEY"} \
        $${NODE_NEW_HOST_KEYS:+--accept-new-host-keys} \
        $${NODE_EMPTYDIR_DATA:+--delete-emptydir-data} $${NODE_UNMANAGED_PODS:+--delete-unmanaged-pods}
    END
  }
}

resource "terraform_data" "configuration" {
  triggers_replace = sha256(var.config)
  depends_on       = [terraform_data.node]

  provisioner "local-exec" {
    environment = local.ssh_with_config
    command     = local.add
  }
}
