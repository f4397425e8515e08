//! The saved description of the node's identity. `token`, `credentials` and the daemon read it
//! instead of the configuration, so a broken edit there never cuts the node off.

use serde::{Deserialize, Serialize};

use crate::config::RolesAnywhere;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub format: u32,
    pub node_name: String,
    pub cluster: String,
    pub region: String,
    /// The machine that this identity belongs to.
    #[serde(flatten)]
    pub owner: MachineIdentity,
    pub credentials_file: bool,
    #[serde(rename = "login")]
    pub auth_method: AuthMethod,
}

/// What tells a machine from a copy of its disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineIdentity {
    pub machine_id: String,
    pub hardware_id: Option<String>,
    /// Set to a new value whenever the machine finds that it is a clone of a running node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_mark: Option<String>,
}

impl MachineIdentity {
    /// Names what has changed. Firmware that stops or starts giving a number is no change.
    pub fn differs(&self, now: &Self) -> Option<&'static str> {
        let hardware_ids = self.hardware_id.as_ref().zip(now.hardware_id.as_ref());
        if self.machine_id != now.machine_id {
            Some("/etc/machine-id")
        } else if hardware_ids.is_some_and(|(then, now)| then != now) {
            Some("the firmware's UUID or serial number")
        } else if now.copy_mark.is_some() && now.copy_mark != self.copy_mark {
            Some("the network adapter, while another machine ran as this node,")
        } else {
            None
        }
    }
}

impl Profile {
    pub const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "provider")]
pub enum AuthMethod {
    /// The key is in a file of its own, because it rotates.
    #[serde(rename = "ssm")]
    Ssm,
    /// AWS's own agent holds the key, and shares its credentials.
    #[serde(rename = "ssm-agent")]
    SsmAgent,
    #[serde(rename = "iam-ra")]
    RolesAnywhere(RolesAnywhere),
    /// kubelet's client certificate, first obtained with a bootstrap token.
    #[serde(rename = "token")]
    Certificate,
}

impl AuthMethod {
    pub fn is_ssm(&self) -> bool {
        matches!(self, Self::Ssm | Self::SsmAgent)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ssm | Self::SsmAgent => "ssm",
            Self::RolesAnywhere(_) => "iam-ra",
            Self::Certificate => "token",
        }
    }
}
