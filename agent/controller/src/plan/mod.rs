//! One step of a group's rollout, free of effects.

mod members;
mod notice;
mod report;
mod snapshot;
mod spec;
mod start;
mod turns;
mod zones;

use cluster::node_groups::{NodeGroup, NodeGroupStatus};
use jiff::Timestamp;

use self::members::{Member, Standing};
pub use self::notice::NoticeChange;
pub use self::snapshot::Cluster;
use self::spec::Rollout;
use crate::node::Node;

/// The status must be written before any notice, since a node checks its notice against it.
#[derive(Debug, PartialEq)]
pub struct Plan {
    pub status: NodeGroupStatus,
    pub notices: Vec<NoticeChange>,
}

/// Zones span the groups, so each group's status must be in `cluster` before the next is planned.
/// `ids` gives the IDs of new turns.
pub fn plan(group: &NodeGroup, cluster: &Cluster, now: Timestamp, ids: &mut fastrand::Rng) -> Plan {
    // The API keeps whole seconds, and a status that has not changed must compare equal.
    let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
    let rollout = Rollout::read(group, cluster, now);
    let mut status = group.status.clone();
    turns::note_edit(&rollout, &mut status);
    turns::settle(&rollout, &mut status);

    let mut members = members::assess(&rollout, &status);
    members::forget_needless_retries(&members, &mut status);
    let shortage = start::start_turns(&rollout, &mut members, &mut status, ids);
    // The next wave, such as the reboots for the next kernel, begins with one node again. A node that
    // is blocked for months must not keep this one open.
    let is_pending = |member: &Member<'_>| matches!(member.standing, Standing::Pending(..));
    if status.turns.is_empty() && !members.iter().any(is_pending) {
        turns::forget_proof(&mut status);
    }
    report::fill_in(&rollout, &members, shortage, &mut status);
    Plan { notices: turns::notices(&rollout, &status), status }
}

/// Removes the notices that no group's status backs, such as those of a deleted group.
pub fn stray_notices(cluster: &Cluster) -> Vec<NoticeChange> {
    let is_stray = |node: &&Node| {
        node.notice().is_some_and(|notice| {
            let group = cluster.groups.get(&notice.group);
            let mut turns = group.into_iter().flat_map(|group| &group.status.turns);
            !turns.any(|turn| turn.node == node.name && turn.id == notice.id)
        })
    };
    cluster.nodes.values().filter(is_stray).map(|node| NoticeChange::of(node, None)).collect()
}

/// Whether the change is more than news for a reader, which can wait a moment.
pub fn is_urgent(old: &NodeGroupStatus, new: &NodeGroupStatus) -> bool {
    let gist = |status: &NodeGroupStatus| {
        let turns = Vec::from_iter(status.turns.iter().map(|turn| turn.id.clone()));
        let reasons = Vec::from_iter(status.conditions.iter().map(|each| each.reason.clone()));
        (status.observed_generation, status.proven_revision.clone(), turns, reasons)
    };
    gist(old) != gist(new) || old.failures != new.failures || old.retries != new.retries
}
