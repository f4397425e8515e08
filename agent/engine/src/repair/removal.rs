//! Finds out whether an administrator has removed this node, and keeps a removed node out.

use std::time::Duration;

use host::images;
use host::units::{self, Unit};
use identity::Identity;
use jiff::Timestamp;
use mesh::frame::Exclusion;
use model::health::RETIRED;
use model::paths::{self, KUBELET_UNIT};
use model::resource::Id;
use model::{Problem, Result};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::findings;
use super::notes::{self, Source};
use crate::admission::ClusterAccess;
use crate::book;
use crate::enrolment::{self, Standing};
use crate::session::Session;

/// For one question. A hub takes two seconds to refuse a node.
const ANSWER: Duration = Duration::from_secs(6);
/// For all of them, before kubelet is restarted to register. A link that has just come back may
/// reach the API server a moment before the hub or AWS.
const BEFORE_REGISTERING: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum NodeState {
    Missing,
    /// It lacks our condition, so kubelet has only just registered it.
    New,
    Established,
    Unseen,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Member,
    Removed(Source),
    /// The hub turns the node away, and has not said that it is removed. An earlier release never does.
    Unwelcome(Problem),
    /// Silence is never taken for a removal.
    Unanswered,
}

impl NodeState {
    fn of(membership: &ClusterAccess) -> Self {
        match &membership.sight {
            Ok(None) => Self::Missing,
            Ok(Some(node)) if node.condition.is_none() => Self::New,
            Ok(Some(_)) => Self::Established,
            Err(_) => Self::Unseen,
        }
    }

    fn needs_confirming(self) -> bool {
        matches!(self, Self::Missing | Self::New)
    }
}

/// `hub revoke` alone only cuts a node off until `hub allow`. With its Node deleted too, it is out.
fn hubs_verdict(standing: Standing, node: NodeState) -> Verdict {
    match standing {
        Standing::Welcome => Verdict::Member,
        Standing::Unreachable => Verdict::Unanswered,
        Standing::Refused(failure) => match (failure.exclusion, node) {
            (Some(Exclusion::Removed), _) | (Some(Exclusion::Revoked), NodeState::Missing) => {
                Verdict::Removed(Source::Hub)
            }
            _ => Verdict::Unwelcome(failure.problem),
        },
    }
}

fn combined(hub: Verdict, aws: Verdict) -> Verdict {
    match (hub, aws) {
        (removed @ Verdict::Removed(_), _) | (_, removed @ Verdict::Removed(_)) => removed,
        (Verdict::Member, aws) => aws,
        (hub, _) => hub,
    }
}

async fn ask_hub(hubs: &[String], name: &str, node: NodeState) -> Verdict {
    if hubs.is_empty() {
        return Verdict::Member;
    }
    if !node.needs_confirming() {
        let overlay = findings::overlay().await;
        if !overlay.is_some_and(|status| status.hubs.iter().any(|hub| hub.rejected)) {
            return Verdict::Member;
        }
    }
    let standing = timeout(ANSWER, enrolment::standing(hubs, name)).await;
    hubs_verdict(standing.unwrap_or(Standing::Unreachable), node)
}

async fn ask_aws(membership: &ClusterAccess, node: NodeState) -> Verdict {
    let identity = &membership.identity;
    let has_expired = identity.credentials_until().is_none_or(|until| until < Timestamp::now());
    if !(node.needs_confirming() || (node == NodeState::Unseen && has_expired)) {
        return Verdict::Member;
    }
    match timeout(ANSWER, identity.is_deregistered()).await {
        Ok(Ok(true)) => Verdict::Removed(Source::Ssm),
        Ok(Ok(false)) => Verdict::Member,
        Ok(Err(_)) | Err(_) => Verdict::Unanswered,
    }
}

async fn ask(session: &Session) -> Result<Verdict> {
    let membership = session.machine.membership()?;
    let hubs = &session.config()?.hubs;
    let name = &membership.identity.profile().node_name;
    let node = NodeState::of(membership);
    let ask_once = async || {
        let (hub, aws) = tokio::join!(ask_hub(hubs, name, node), ask_aws(membership, node));
        combined(hub, aws)
    };
    let deadline = Instant::now() + BEFORE_REGISTERING;
    let mut verdict = ask_once().await;
    while verdict == Verdict::Unanswered
        && node == NodeState::Missing
        && Unit::look_up(KUBELET_UNIT).await?.is_running()
    {
        sleep(Duration::from_secs(1)).await;
        let Ok(answer) = timeout_at(deadline, ask_once()).await else { break };
        verdict = answer;
    }
    Ok(verdict)
}

/// Asks where there is cause to, and keeps the node out if it has been removed. Otherwise gives the
/// reason, if there is one, why its missing Node must not be registered yet.
pub async fn enforce(session: &Session) -> Result<Option<Problem>> {
    if notes::retirement().is_none() {
        match ask(session).await? {
            Verdict::Removed(source) => notes::retire(source)?,
            Verdict::Unwelcome(problem)
                if NodeState::of(session.machine.membership()?) == NodeState::Missing =>
            {
                return Ok(Some(problem.during("the missing Node is not registered again")));
            }
            _ => return Ok(None),
        }
    }
    stay_out().await.map(|()| None)
}

/// For a node whose join is unfinished, which [`enforce`] never sees. Fails if it has been removed.
pub async fn keep_out_if_retired() -> Result<()> {
    let Some(removed) = notes::retirement() else { return Ok(()) };
    if book::peek()?.entries.contains_key(&Id::file(paths::KUBELET)) {
        stay_out().await?;
    }
    Err(removed)
}

/// Asks SSM whether a deregistration is why the join has failed.
pub async fn note_deregistration() -> Result<()> {
    let Some(Ok(identity)) = book::peek()?.profile.map(Identity::of) else { return Ok(()) };
    match timeout(ANSWER, identity.is_deregistered()).await {
        Ok(Ok(true)) => notes::retire(Source::Ssm),
        _ => Ok(()),
    }
}

/// kubelet would register the Node at its next start. Without kubelet nothing would end the pods,
/// which the cluster starts elsewhere. Their volumes stay.
async fn stay_out() -> Result<()> {
    units::disable(KUBELET_UNIT)?;
    let kubelet = Unit::look_up(KUBELET_UNIT).await?;
    if kubelet.is_running() || kubelet.has_job() {
        tracing::warn!("stopping kubelet and the pods, because this node has been removed");
    }
    // Also ends the pause between two starts of a kubelet that fails.
    units::stop(KUBELET_UNIT).await?;
    // systemd would go on reporting it as enabled, and `init` would not enable it again.
    if kubelet.starts_at_boot() {
        units::reload().await?;
    }
    if images::health().await.is_ok() {
        images::stop_pods(|_| true).await?;
    }
    Ok(())
}

/// For `init`, once the hub and AWS have accepted the node. It comes before the pass, since a node
/// whose pass fails in part, as over its GPUs, has joined all the same.
pub async fn rejoin(session: &Session) -> Result<()> {
    let membership = session.machine.membership()?;
    // A `remove` that is at work, or was cut off, has left it.
    let is_marked = membership.node().is_some_and(|node| node.annotations.contains_key(RETIRED));
    // The service finishes a join, but never takes a removal back.
    if session.machine.in_service {
        if is_marked {
            notes::retire(Source::Cluster)?;
        }
        return notes::retirement().map_or(Ok(()), Err);
    }
    if is_marked {
        membership.api.annotate(&[(RETIRED, None)]).await?;
    }
    notes::start_over()
}

#[cfg(test)]
mod tests {
    use overlay::link::Failure;

    use super::*;

    const STATES: [NodeState; 4] =
        [NodeState::Missing, NodeState::New, NodeState::Established, NodeState::Unseen];

    fn refused(exclusion: Option<Exclusion>) -> Standing {
        Standing::Refused(Failure { problem: Problem::new("", "", ""), rejected: true, exclusion })
    }

    fn removes(standing: Standing, node: NodeState) -> bool {
        hubs_verdict(standing, node) == Verdict::Removed(Source::Hub)
    }

    #[test]
    fn silence_or_a_plain_refusal_removes_no_node() {
        for node in STATES {
            assert!(!removes(Standing::Welcome, node));
            assert!(!removes(Standing::Unreachable, node));
            assert!(!removes(refused(None), node));
            assert!(!removes(refused(Some(Exclusion::Unknown)), node));
        }
    }

    #[test]
    fn a_revocation_removes_a_node_only_once_its_node_is_gone() {
        for node in STATES {
            assert!(removes(refused(Some(Exclusion::Removed)), node));
            assert_eq!(
                removes(refused(Some(Exclusion::Revoked)), node),
                node == NodeState::Missing
            );
        }
    }

    #[test]
    fn either_answer_removes_and_a_missing_one_is_asked_for_again() {
        let by_ssm = || Verdict::Removed(Source::Ssm);
        assert_eq!(combined(Verdict::Member, by_ssm()), by_ssm());
        assert_eq!(combined(Verdict::Unanswered, by_ssm()), by_ssm());
        assert_eq!(combined(Verdict::Member, Verdict::Unanswered), Verdict::Unanswered);
        assert_eq!(combined(Verdict::Unanswered, Verdict::Member), Verdict::Unanswered);
    }
}
