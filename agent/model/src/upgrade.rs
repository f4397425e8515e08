//! The saved state of an upgrade.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::config::{GroupSettings, Overrides};
use crate::drain::Drain;
use crate::release::Release;
use crate::runtime::Runtime;
use crate::{Digest, Minor, Problem, Result, Secret, Version, checks};

/// One side of an upgrade.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pins {
    pub release: Release,
    pub runtime: Runtime,
    pub cluster: Cluster,
    pub config: Secret,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flags: Option<Overrides>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupSettings>,
    pub containerd_fragments: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upgrade {
    pub phase: Phase,
    pub from: Pins,
    pub to: Pins,
    /// By URL, what was verified before the first change.
    pub digests: BTreeMap<String, Digest>,
    /// The configuration was given with the command, so its file is written too.
    pub saves_config: bool,
    pub drain: Drain,
    pub ready_timeout: Duration,
    /// It was asked for through the Node, which is therefore told how it goes.
    pub remote: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case")]
pub enum Phase {
    Draining,
    Switching,
    RollingBack {
        why: Problem,
    },
    /// Only the cluster has yet to be told. A node that is not `usable` stays cordoned.
    Closing {
        failure: Option<Problem>,
        usable: bool,
    },
}

pub fn check_versions(from: Version, to: Minor, cluster: Minor, downgrade: bool) -> Result<()> {
    let what = || format!("cannot move this node from Kubernetes {from} to {to}");
    if !checks::within_skew(Version(to.0, to.1, 0), cluster) {
        return Err(Problem::new(
            what(),
            format!(
                "the cluster is at {cluster}, and the version skew policy lets kubelet be up to three minor versions older, and never newer"
            ),
            format!("Ask for {cluster}, or upgrade the control plane first."),
        ));
    }
    if to < from.minor() && !downgrade {
        return Err(Problem::new(
            what(),
            "that is a downgrade, and an older kubelet may not read the newer one's state",
            "To go back all the same, run the command on the node with --allow-downgrade.",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_may_catch_up_with_the_cluster_but_not_pass_it_or_go_back() {
        let moves = |to, downgrade| {
            check_versions(Version(1, 32, 5), Minor(1, to), Minor(1, 34), downgrade).is_ok()
        };
        assert_eq!([31, 32, 34, 35].map(|to| moves(to, false)), [false, true, true, false]);
        assert_eq!([30, 31].map(|to| moves(to, true)), [false, true]);
    }
}
