//! Where each of a group's nodes stands.

use std::collections::{BTreeMap, BTreeSet};

use cluster::node_groups::{NodeGroupStatus, Retry, RetryReason};
use model::config::Management;
use model::group::{DO_NOT_DISRUPT, Needs};
use model::rollout::RolloutPhase;

use super::spec::Rollout;
use crate::node::Node;

pub struct Member<'a> {
    pub node: &'a Node,
    pub standing: Standing,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Standing {
    Current,
    Updating,
    /// It may have a turn as soon as there is room.
    Pending(Needs, Option<Retry>),
    Blocked(Hold),
    Failed,
    Offline,
    /// On purpose, so it does not keep the group from being Ready.
    Skipped(Hold),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hold {
    pub reason: &'static str,
    pub message: String,
}

impl Hold {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl Standing {
    /// It is reachable, and not known to be current.
    pub fn is_behind(&self) -> bool {
        !matches!(self, Self::Current | Self::Offline | Self::Skipped(_))
    }
}

pub fn assess<'a>(rollout: &Rollout<'a>, status: &NodeGroupStatus) -> Vec<Member<'a>> {
    let turns: BTreeSet<_> = status.turns.iter().map(|turn| &turn.node).collect();
    let failed: BTreeSet<_> = status.failures.iter().map(|failure| &failure.node).collect();
    let retries: BTreeMap<_, _> = status.retries.iter().map(|retry| (&retry.node, retry)).collect();
    let member = |&node: &&'a Node| {
        let standing = if turns.contains(&node.name) {
            Standing::Updating
        } else if failed.contains(&node.name) {
            Standing::Failed
        } else {
            standing_of(rollout, node, retries.get(&node.name).copied())
        };
        Member { node, standing }
    };
    rollout.nodes.values().map(member).collect()
}

pub fn forget_needless_retries(members: &[Member<'_>], status: &mut NodeGroupStatus) {
    let may_need_a_turn =
        |member: &&Member<'_>| member.standing.is_behind() || member.standing == Standing::Offline;
    let names: BTreeSet<_> =
        members.iter().filter(may_need_a_turn).map(|it| &it.node.name).collect();
    status.retries.retain(|retry| names.contains(&retry.node));
}

fn standing_of(rollout: &Rollout<'_>, node: &Node, retry: Option<&Retry>) -> Standing {
    if rollout.skips(node) {
        return Standing::Skipped(Hold::new("SkipNodes", "spec.skipNodes names it"));
    }
    if node.state.as_ref().is_some_and(|state| state.management == Management::Local) {
        return Standing::Skipped(Hold::new(
            "ManagedLocally",
            "its file has spec.management: local",
        ));
    }
    if node.is_offline() {
        return Standing::Offline;
    }
    if let Some(other) = rollout.rival_for(node) {
        let message = format!("the group {other} selects it too, so both leave it alone");
        return Standing::Blocked(Hold::new("InTwoGroups", message));
    }
    if rollout.goal.is_none() {
        return Standing::Pending(Needs::default(), None);
    }
    match needs_of(rollout, node) {
        Err(hold) => Standing::Blocked(hold),
        Ok(needs) if needs.is_empty() => Standing::Current,
        Ok(needs) => match obstacle(rollout, node, needs, retry) {
            Some(hold) => Standing::Blocked(hold),
            None => Standing::Pending(needs, retry.cloned()),
        },
    }
}

pub fn needs_of(rollout: &Rollout<'_>, node: &Node) -> Result<Needs, Hold> {
    let unsuitable = |message: &str| Hold::new("Unsuitable", message);
    let goal = rollout.goal.as_ref().ok_or_else(|| unsuitable("the group's spec is invalid"))?;
    let state = node.state.as_ref().ok_or_else(|| {
        let message = "it publishes no state, as is so of nodegraft 0.1. Run `nodegraft upgrade --agent` for it.";
        Hold::new("AgentTooOld", message)
    })?;
    let kubelet = node.kubelet.ok_or_else(|| unsuitable("its kubelet reports no version"))?;
    goal.needs(state, kubelet, &node.architecture)
        .map_err(|problem| unsuitable(&problem.one_line()))
}

fn obstacle(
    rollout: &Rollout<'_>,
    node: &Node,
    needs: Needs,
    retry: Option<&Retry>,
) -> Option<Hold> {
    if node.do_not_disrupt {
        return Some(Hold::new("DoNotDisrupt", format!("its Node is annotated {DO_NOT_DISRUPT}")));
    }
    if node.is_busy() || rollout.other_turns.contains(node.name.as_str()) {
        return Some(Hold::new("Busy", "it has another request to finish first"));
    }
    let retry = retry.filter(|retry| rollout.now < retry.not_before)?;
    Some(match retry.reason {
        RetryReason::Blocked => {
            let answer = node.progress.as_ref().filter(|it| it.phase == RolloutPhase::Blocked);
            Hold::new("Blocked", answer.map_or("it could not take its turn", |it| &it.message))
        }
        RetryReason::Unanswered => Hold::new(
            "Unanswered",
            "it did not take up its turn. Check that nodegraft.service runs there.",
        ),
        RetryReason::NotCurrent => {
            Hold::new("NotCurrent", format!("after its turn it still needs {}", describe(needs)))
        }
        RetryReason::Cancelled | RetryReason::Failed => {
            Hold::new("Cancelled", "its last turn was called off")
        }
    })
}

pub fn changes(needs: Needs) -> impl Iterator<Item = &'static str> {
    let Needs { agent, settings, version, reboot, recovery } = needs;
    let all = [
        (agent, "the agent"),
        (settings, "the settings"),
        (version, "the version"),
        (reboot, "a reboot"),
        (recovery, "to recover from its last change"),
    ];
    all.into_iter().filter(|(is_needed, _)| *is_needed).map(|(_, name)| name)
}

/// What a success of this node would show to work. Each architecture has an agent of its own.
pub fn to_prove(needs: Needs, node: &Node) -> BTreeSet<String> {
    let others = changes(Needs { agent: false, recovery: false, ..needs }).map(str::to_owned);
    others.chain(needs.agent.then(|| format!("the agent for {}", node.architecture))).collect()
}

pub fn describe(needs: Needs) -> String {
    Vec::from_iter(changes(needs)).join(" and ")
}
