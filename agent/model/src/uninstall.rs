//! The saved state of an uninstall.

use serde::{Deserialize, Serialize};

use crate::drain::Drain;
use crate::upgrade::Upgrade;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub phase: Phase,
    pub node_name: Option<String>,
    pub drain: Drain,
    pub deregister: bool,
    pub force: bool,
    /// containerd is ours, and has said whose data it holds.
    pub brought_runtime: bool,
    /// Something else has come to use the containerd that we brought.
    pub keep_runtime: bool,
    /// An unfinished upgrade, which goes on if the uninstall is called off.
    pub displaced: Option<Box<Upgrade>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The drain and the deregistration. Until they are done, the node is intact.
    Leaving,
    /// Pods, their mounts and kubelet's state.
    Stopping,
    Undoing,
}
