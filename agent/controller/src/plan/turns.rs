//! Follows each turn from its notice to its outcome.

use cluster::node_groups::{NodeFailure, NodeGroupStatus, Retry, RetryReason, TurnRecord};
use jiff::SignedDuration;
use model::rollout::{RolloutPhase, RolloutProgress, Turn};

use super::members::{describe, needs_of};
use super::notice::NoticeChange;
use super::spec::Rollout;
use crate::node::Node;

/// For a node to take up its notice.
const ANSWER_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
/// A node that is no longer the group's cannot hold a turn for longer.
const ABANDON_AFTER: SignedDuration = SignedDuration::from_hours(1);
const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(15);
const MAX_BACKOFF: SignedDuration = SignedDuration::from_mins(10);
const MAX_RETRIES: usize = 1000;

/// Any edit of the spec lifts the failures and the backoffs.
pub fn note_edit(rollout: &Rollout<'_>, status: &mut NodeGroupStatus) {
    let generation = rollout.group.metadata.generation.unwrap_or_default();
    if std::mem::replace(&mut status.observed_generation, generation) == generation {
        return;
    }
    if status.proven_revision.as_ref() != Some(&rollout.revision) {
        forget_proof(status);
    }
    status.retries.retain(|retry| retry.reason == RetryReason::Failed);
    for failure in std::mem::take(&mut status.failures) {
        retry_later(rollout, status, &failure.node, RetryReason::Failed);
    }
}

/// Ends the turns that are over, and copies the others' phases.
pub fn settle(rollout: &Rollout<'_>, status: &mut NodeGroupStatus) {
    let mut unanswered = Vec::new();
    for mut turn in std::mem::take(&mut status.turns) {
        let Some(node) = rollout.cluster.nodes.get(&turn.node) else { continue };
        match node.answer_to(&turn.id) {
            Some(answer) if answer.phase.is_outcome() => {
                conclude(rollout, status, &turn, node, answer)
            }
            Some(_) if is_abandoned(rollout, &turn, node) => {}
            Some(answer) => {
                (turn.phase, turn.message) = (answer.phase.to_string(), answer.message.clone());
                status.turns.push(turn);
            }
            None => unanswered.push((turn, node)),
        }
    }
    // These go last, since a failure among the others calls them off.
    for (turn, node) in unanswered {
        if has_notice(rollout, &turn, node) || may_give_notice(rollout, status, &turn, node) {
            status.turns.push(turn);
        } else if is_overdue(rollout, &turn) {
            retry_later(rollout, status, &node.name, RetryReason::Unanswered);
        }
    }
    status.turns.sort_by(|left, right| left.node.cmp(&right.node));
}

/// What the Nodes lack, or have too much, for the turns in `status`.
pub fn notices(rollout: &Rollout<'_>, status: &NodeGroupStatus) -> Vec<NoticeChange> {
    let change = |turn: &TurnRecord| {
        let node = rollout.cluster.nodes.get(&turn.node)?;
        let has_begun = node.answer_to(&turn.id).is_some();
        if has_notice(rollout, turn, node) {
            let stays =
                is_valid(rollout, turn, node) && (has_begun || may_begin(rollout, status, turn));
            return (!stays).then(|| NoticeChange::of(node, None));
        }
        let notice = Turn { group: rollout.group.name().into(), id: turn.id.clone() };
        (!has_begun).then(|| NoticeChange::of(node, Some(notice.annotation())))
    };
    status.turns.iter().filter_map(change).collect()
}

fn has_notice(rollout: &Rollout<'_>, turn: &TurnRecord, node: &Node) -> bool {
    node.notice().is_some_and(|notice| notice.group == rollout.group.name() && notice.id == turn.id)
}

fn is_valid(rollout: &Rollout<'_>, turn: &TurnRecord, node: &Node) -> bool {
    turn.revision == rollout.revision && rollout.governs(node)
}

fn is_overdue(rollout: &Rollout<'_>, turn: &TurnRecord) -> bool {
    rollout.now.duration_since(turn.started_at) >= ANSWER_TIMEOUT
}

fn may_begin(rollout: &Rollout<'_>, status: &NodeGroupStatus, turn: &TurnRecord) -> bool {
    status.failures.is_empty() && !is_overdue(rollout, turn)
}

/// For a turn that was written down, and whose notice did not follow.
fn may_give_notice(
    rollout: &Rollout<'_>,
    status: &NodeGroupStatus,
    turn: &TurnRecord,
    node: &Node,
) -> bool {
    let is_open = !rollout.group.spec.paused && rollout.budget.as_ref().is_ok_and(|&most| most > 0);
    let is_free = !node.is_busy() && !node.is_offline() && !node.do_not_disrupt;
    is_open && is_free && is_valid(rollout, turn, node) && may_begin(rollout, status, turn)
}

/// `skipNodes` is the way past a node that has died in its turn.
fn is_abandoned(rollout: &Rollout<'_>, turn: &TurnRecord, node: &Node) -> bool {
    let is_stuck =
        node.is_offline() || rollout.now.duration_since(turn.started_at) >= ABANDON_AFTER;
    is_stuck && !rollout.governs(node)
}

fn conclude(
    rollout: &Rollout<'_>,
    status: &mut NodeGroupStatus,
    turn: &TurnRecord,
    node: &Node,
    answer: &RolloutProgress,
) {
    let name = &node.name;
    // What became of an earlier goal says nothing of this one.
    if turn.revision != rollout.revision {
        if answer.phase == RolloutPhase::Failed {
            retry_later(rollout, status, name, RetryReason::Failed);
        }
        return;
    }
    match answer.phase {
        RolloutPhase::Failed if rollout.skips(node) => {}
        RolloutPhase::Failed => fail(rollout, status, name, answer.message.clone()),
        RolloutPhase::Upgraded | RolloutPhase::Rebooted | RolloutPhase::Unchanged => {
            conclude_success(rollout, status, turn, node);
        }
        RolloutPhase::Blocked => retry_later(rollout, status, name, RetryReason::Blocked),
        _ => retry_later(rollout, status, name, RetryReason::Cancelled),
    }
}

/// A node that keeps falling short would otherwise be drained or rebooted without end.
fn conclude_success(
    rollout: &Rollout<'_>,
    status: &mut NodeGroupStatus,
    turn: &TurnRecord,
    node: &Node,
) {
    let Ok(needs) = needs_of(rollout, node) else { return };
    if needs.is_empty() {
        if status.failures.is_empty() {
            status.proven_revision = Some(rollout.revision.clone());
            status.proven_changes.extend(turn.changes.iter().cloned());
        }
    } else if status.retries.iter().any(|retry| retry.node == node.name && retry.fell_short) {
        let message = format!("it has twice reported success, and still needs {}", describe(needs));
        fail(rollout, status, &node.name, message);
    } else {
        retry_later(rollout, status, &node.name, RetryReason::NotCurrent);
    }
}

/// One node goes first again.
pub fn forget_proof(status: &mut NodeGroupStatus) {
    status.proven_revision = None;
    status.proven_changes.clear();
}

fn fail(rollout: &Rollout<'_>, status: &mut NodeGroupStatus, node: &str, message: String) {
    forget_proof(status);
    status.failures.push(NodeFailure { node: node.into(), failed_at: rollout.now, message });
}

fn retry_later(
    rollout: &Rollout<'_>,
    status: &mut NodeGroupStatus,
    node: &str,
    reason: RetryReason,
) {
    let retries = &mut status.retries;
    let earlier = retries.iter().position(|retry| retry.node == node).map(|at| retries.remove(at));
    let (attempts, fell_short) = earlier.map_or((0, false), |it| (it.attempts, it.fell_short));
    let delay = match reason {
        RetryReason::Failed => SignedDuration::ZERO,
        _ => FIRST_BACKOFF.saturating_mul(2_i32.saturating_pow(attempts)).min(MAX_BACKOFF),
    };
    retries.push(Retry {
        node: node.into(),
        reason,
        attempts: attempts.saturating_add(1),
        not_before: rollout.now + delay,
        fell_short: fell_short || reason == RetryReason::NotCurrent,
    });
    retries.drain(..retries.len().saturating_sub(MAX_RETRIES));
}
