# Renders what `nodegraft cloud-init` prints, with no need for nodegraft where Terraform runs.

terraform {
  required_version = ">= 1.4"
}

variable "config" {
  description = "The text of a NodeConfig, such as the config module's, or of a HubConfig."
  type        = string
  sensitive   = true
}

variable "hub" {
  description = "Whether the machine is to be a hub."
  type        = bool
  default     = false
}

variable "binary" {
  description = "Where the machine downloads the static nodegraft, and that file's SHA-256."
  type        = object({ url = string, sha256 = string })

  validation {
    condition     = can(regex("^https?://[^\\s\"\\\\]+$", var.binary.url))
    error_message = "The URL must be http:// or https://, with no space, double quote or backslash."
  }

  validation {
    condition     = can(regex("^[0-9a-fA-F]{64}$", var.binary.sha256))
    error_message = "The SHA-256 must be 64 hex digits."
  }
}

locals {
  checkout = "${path.module}/../../.."
  unit     = var.hub ? "nodegraft-hub.service" : "nodegraft.service"
  pinned   = replace(file("${local.checkout}/cloud-init/fetch.sh"), "@SHA256@", lower(var.binary.sha256))
  # The download uses the same proxy as the node.
  proxy = try(yamldecode(var.config).spec.proxy, null)
  settings_of_fetch = [
    ["url", var.binary.url],
    ["export https_proxy", try(local.proxy.https, null)],
    ["export http_proxy", try(coalesce(try(local.proxy.http, null), local.proxy.https), null)],
    ["export no_proxy", try(join(",", local.proxy.noProxy), tostring(local.proxy.noProxy), null)],
    ["ca_file", try(local.proxy.caFile, null)],
  ]
  assignments = compact([
    for one in local.settings_of_fetch :
    one[1] == null || one[1] == "direct" ? "" : "${one[0]}='${replace(one[1], "'", "'\\''")}'"
  ])
  files = [
    ["/etc/nodegraft/${var.hub ? "hub" : "config"}.yaml", "0600", var.config],
    ["/etc/nodegraft/fetch.sh", "0600", replace(local.pinned, "url='@URL@'", join("\n", local.assignments))],
    ["/etc/systemd/system/${local.unit}.d/10-fetch.conf", "0644", file("${local.checkout}/cloud-init/fetch.conf")],
    ["/etc/systemd/system/${local.unit}", "0644", file("${local.checkout}/systemd/${local.unit}")],
  ]
  settings = {
    write_files = [
      for one in local.files : { path = one[0], permissions = one[1], encoding = "gz+b64", content = base64gzip(one[2]) }
    ]
    # cloud-init writes the files on the first boot alone and does not sync them.
    runcmd = [
      ["systemctl", "daemon-reload"],
      ["systemctl", "enable", local.unit],
      ["sync"],
      ["systemctl", "start", "--no-block", local.unit],
    ]
  }
}

output "user_data" {
  description = "The cloud-config. It holds any secret of the configuration."
  sensitive   = true
  value       = "#cloud-config\n${yamlencode(local.settings)}"
}
