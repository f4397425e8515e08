//! The saved description of the node's identity. `token`, `credentials` and the service read it
//! in place of the configuration, so a broken edit there never cuts the node off.

use serde::{Deserialize, Serialize};

use crate::config::RolesAnywhere;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub format: u32,
    pub node_name: String,
    pub cluster: String,
    pub region: String,
    /// The machine that this identity belongs to.
    pub machine_id: String,
    pub credentials_file: bool,
    pub login: Login,
}

impl Profile {
    pub const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "provider")]
pub enum Login {
    /// The key is in a file of its own, because it rotates.
    #[serde(rename = "ssm")]
    Ssm,
    #[serde(rename = "iam-ra")]
    RolesAnywhere(RolesAnywhere),
}

impl Login {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Ssm => "ssm",
            Self::RolesAnywhere(_) => "iam-ra",
        }
    }
}
