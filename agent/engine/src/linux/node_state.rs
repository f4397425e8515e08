//! What the node tells the NodeGroup controller about itself.

use model::config::GroupSettings;
use model::group::NodeState;
use model::ledger::OwnCordon;
use model::{Result, Version, reboot};

use super::platform::LinuxNode;
use crate::state::StateDir;

pub fn of(node: &LinuxNode) -> Result<NodeState> {
    let config = node.config()?;
    let facts = &node.inputs.facts;
    let gpus = config.nvidia.map(|_| &facts.nvidia);
    Ok(NodeState {
        management: StateDir::system().management(config),
        settings: config.group.as_ref().map(GroupSettings::digest),
        agent_version: Version::find(env!("CARGO_PKG_VERSION")).expect("Cargo has checked it"),
        agent_sha256: facts.agent.clone(),
        packaged: facts.packaged,
        reboot_needed: reboot::reasons(&host::boot::facts(), gpus),
        is_kept_cordoned: node.backend.ledger.read(|ledger| ledger.cordon == Some(OwnCordon::Kept)),
    })
}
