//! The fields of a NodeGroup that say what its nodes should be.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::node_state::NodeState;
use crate::config::GroupSettings;
use crate::{Digest, Problem, Result, Version, VersionRequest};

/// `config`, `version`, `agent` and `reboot`, once they have been read and checked.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GroupGoal {
    /// `None` for an empty `config`, which takes a group's earlier settings off a node.
    pub settings: Option<GroupSettings>,
    pub version: Option<VersionRequest>,
    pub agent: Option<Agent>,
    pub reboot: RebootPolicy,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Agent {
    /// By architecture, as Kubernetes names it.
    Binaries(BTreeMap<String, AgentBinary>),
    Package(Version),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentBinary {
    pub url: String,
    pub sha256: Digest,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RebootPolicy {
    #[default]
    Never,
    IfNeeded,
}

/// What a node has to change to be current.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Needs {
    pub agent: bool,
    pub settings: bool,
    pub version: bool,
    pub reboot: bool,
    /// Its health has to be confirmed, so that it can lift the cordon of an earlier change.
    pub recovery: bool,
}

impl Needs {
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl GroupGoal {
    /// Fails if the group cannot be applied to this node at all.
    pub fn needs(&self, state: &NodeState, kubelet: Version, architecture: &str) -> Result<Needs> {
        Ok(Needs {
            agent: self.needs_agent(state, architecture)?,
            settings: self.settings.as_ref().map(GroupSettings::digest) != state.settings,
            version: self.version.is_some_and(|version| is_behind(kubelet, version)),
            reboot: self.reboot == RebootPolicy::IfNeeded && !state.reboot_needed.is_empty(),
            recovery: state.is_kept_cordoned,
        })
    }

    fn needs_agent(&self, state: &NodeState, architecture: &str) -> Result<bool> {
        let refuse = |cause: &str, fix: &str| {
            Err(Problem::new("the group's agent does not suit the node", cause, fix))
        };
        match &self.agent {
            None => Ok(false),
            Some(Agent::Package(version)) if state.packaged => Ok(*version != state.agent_version),
            Some(Agent::Package(_)) => refuse(
                "the group names a package version, and no package has installed nodegraft there",
                "Put the node in a group whose agent has a url.",
            ),
            Some(Agent::Binaries(_)) if state.packaged => refuse(
                "the group names a binary, and a package owns nodegraft there",
                "Put the node in a group whose agent has a version.",
            ),
            Some(Agent::Binaries(binaries)) => match binaries.get(architecture) {
                Some(binary) => Ok(binary.sha256 != state.agent_sha256),
                None => refuse(
                    "the group names no binary for the node's architecture",
                    "Add one under spec.agent.",
                ),
            },
        }
    }
}

/// A group never downgrades kubelet, and a new node joins at the cluster's version.
fn is_behind(kubelet: Version, wanted: VersionRequest) -> bool {
    match wanted {
        VersionRequest::Latest(minor) => kubelet.minor() < minor,
        VersionRequest::Exact(version) => kubelet < version,
    }
}
