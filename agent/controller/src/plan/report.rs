//! The parts of a status that are for its readers: counts, conditions and reasons.

use cluster::node_groups::{Counts, HeldNode, NodeGroupStatus, PROGRESSING, READY, STALLED};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::members::{Hold, Member, Standing};
use super::spec::Rollout;
use crate::node::one_line;

const MAX_HELD_NODES: usize = 50;
const MAX_MESSAGE: usize = 2000;

/// `shortage` is why the budget has held a node back.
pub fn fill_in(
    rollout: &Rollout<'_>,
    members: &[Member<'_>],
    shortage: Option<String>,
    status: &mut NodeGroupStatus,
) {
    status.counts = count(members);
    status.held_nodes = held_nodes(members);
    let (reason, message) = summary(rollout, shortage, status);
    let message = one_line(&message, MAX_MESSAGE);
    let condition = |(kind, holds): (&str, bool)| {
        let value = if holds { "True" } else { "False" };
        let unchanged = status.condition(kind).filter(|earlier| earlier.status == value);
        Condition {
            type_: kind.into(),
            status: value.into(),
            reason: reason.into(),
            message: message.clone(),
            observed_generation: Some(status.observed_generation),
            last_transition_time: unchanged
                .map_or(Time(rollout.now), |it| it.last_transition_time.clone()),
        }
    };
    let conditions = [
        (READY, matches!(reason, "NodesCurrent" | "NoNodes")),
        (PROGRESSING, reason == "RollingOut"),
        (STALLED, matches!(reason, "InvalidSpec" | "NodeFailed")),
    ];
    status.conditions = conditions.map(condition).into();
}

fn count(members: &[Member<'_>]) -> Counts {
    let mut counts = Counts { nodes: members.len(), ..Counts::default() };
    for member in members {
        *match member.standing {
            Standing::Current => &mut counts.current,
            Standing::Updating => &mut counts.updating,
            Standing::Pending(..) => &mut counts.pending,
            Standing::Blocked(_) => &mut counts.blocked,
            Standing::Failed => &mut counts.failed,
            Standing::Offline => &mut counts.offline,
            Standing::Skipped(_) => &mut counts.skipped,
        } += 1;
    }
    counts
}

/// Those that hold up the rollout come first.
fn held_nodes(members: &[Member<'_>]) -> Vec<HeldNode> {
    let in_turn = Hold::new(
        "OfflineInTurn",
        "it counts against the budget until it returns, or spec.skipNodes names it",
    );
    let offline = Hold::new("Offline", "it catches up when it returns");
    let mut held = Vec::from_iter(members.iter().filter_map(|Member { node, standing }| {
        let (rank, hold) = match standing {
            Standing::Updating if node.is_offline() => (0, &in_turn),
            Standing::Blocked(hold) => (1, hold),
            Standing::Offline => (2, &offline),
            Standing::Skipped(hold) => (3, hold),
            _ => return None,
        };
        Some((rank, &node.name, hold))
    }));
    held.sort_by_key(|(rank, ..)| *rank);
    let listed = held.into_iter().take(MAX_HELD_NODES).map(|(_, node, hold)| HeldNode {
        node: node.clone(),
        reason: hold.reason.into(),
        message: hold.message.clone(),
    });
    listed.collect()
}

/// The reason and the message of all three conditions.
fn summary(
    rollout: &Rollout<'_>,
    shortage: Option<String>,
    status: &NodeGroupStatus,
) -> (&'static str, String) {
    let counts = status.counts;
    let others = counts.by_state().into_iter().skip(1).filter(|(_, count)| *count > 0);
    let others = String::from_iter(others.map(|(state, count)| format!(", {count} {state}")));
    let progress = format!("{} of {} nodes are current{others}", counts.current, counts.nodes);

    if let Err(problem) = &rollout.budget {
        ("InvalidSpec", problem.one_line())
    } else if let Some(first) = status.failures.first() {
        (
            "NodeFailed",
            format!(
                "{} has failed, and no node starts until the spec is edited: {}",
                first.node, first.message
            ),
        )
    } else if !status.turns.is_empty() {
        ("RollingOut", progress)
    } else if counts.nodes == 0 {
        ("NoNodes", "the selector matches no node that runs nodegraft".into())
    } else if counts.pending + counts.blocked == 0 {
        ("NodesCurrent", progress)
    } else if rollout.group.spec.paused {
        ("Paused", progress)
    } else {
        let first_held =
            || status.held_nodes.first().map(|it| format!("{}: {}", it.node, it.message));
        ("Blocked", format!("{progress}; {}", shortage.or_else(first_held).unwrap_or_default()))
    }
}
