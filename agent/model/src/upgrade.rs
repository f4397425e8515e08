//! The saved state of an upgrade. A change of a group's settings and a reboot are upgrades too, in
//! which the software may stay the same.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::config::{GroupSettings, Overrides};
use crate::drain::Drain;
use crate::release::Release;
use crate::runtime::Runtime;
use crate::self_test::SelfTestBaseline;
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
    /// The annotation that has asked for it. It is called off if that goes before the switch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// When the request's timeout ends, however often the drain is taken up again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub switch_by: Option<Timestamp>,
    /// The machine is rebooted after the switch.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reboot: bool,
    #[serde(default, skip_serializing_if = "SelfTestBaseline::is_empty")]
    pub self_test: SelfTestBaseline,
    /// The Node was not Ready before it either.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_not_ready: bool,
}

impl Upgrade {
    pub fn only_reboots(&self) -> bool {
        self.reboot && self.from == self.to
    }

    pub fn is_groups_turn(&self) -> bool {
        !self.drain.on_blocked.waits()
    }

    fn only_changes_group_settings(&self) -> bool {
        self.from.release.version == self.to.release.version && self.from.group != self.to.group
    }

    /// What messages call it.
    pub fn name(&self) -> String {
        if self.only_reboots() {
            "the reboot".into()
        } else if self.only_changes_group_settings() {
            "the change of the group's settings".into()
        } else {
            format!("the upgrade to {}", self.to.release.version)
        }
    }

    /// What messages call the side that it starts from.
    pub fn origin(&self) -> String {
        if self.only_changes_group_settings() {
            "the earlier settings".into()
        } else {
            self.from.release.version.to_string()
        }
    }

    /// The text of the Event after a success.
    pub fn achievement(&self) -> String {
        let mut sentences = Vec::new();
        if !self.only_reboots() && !self.only_changes_group_settings() {
            let [from, to] = [&self.from, &self.to].map(|side| side.release.version);
            sentences.push(format!("Upgraded from {from} to {to}."));
        }
        if self.from.group != self.to.group {
            sentences.push("Applied the group's settings.".into());
        }
        if self.reboot {
            sentences.push("Rebooted.".into());
        }
        sentences.join(" ")
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case")]
pub enum Phase {
    Draining,
    Switching,
    /// It lasts from just before the reboot until the node is healthy after it.
    Rebooting,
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
