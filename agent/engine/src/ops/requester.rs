//! Whoever has asked for a change through the Node, and waits for the answer there.

use std::time::Duration;

use cluster::Node;
use model::drain::Drain;
use model::group::NodeState;
use model::rollout::{PROGRESS, REQUEST, Request, RolloutPhase, RolloutProgress};
use model::{ErrorKind, Problem, Result};
use tokio::time::sleep;

use crate::state::ClusterApi;

const POLL: Duration = Duration::from_secs(2);

pub struct Requester<'a, A> {
    pub api: &'a A,
    /// The annotation, as it was found.
    pub request: &'a str,
}

impl<A: ClusterApi> Requester<'_, A> {
    fn progress(&self, phase: RolloutPhase, message: &str) -> RolloutProgress {
        let request = Request::parse(self.request).ok();
        let id = request.as_ref().and_then(Request::id).map(str::to_owned);
        RolloutProgress { id, phase, message: model::health::clipped(message) }
    }

    /// How far this request has come, if `node` shows that.
    pub fn progress_on(&self, node: &Node) -> Option<RolloutProgress> {
        let shown = RolloutProgress::parse(node.annotations.get(PROGRESS)?)?;
        let is_ours = shown.id == self.progress(RolloutPhase::Downloading, "").id;
        (is_ours && !shown.phase.is_outcome()).then_some(shown)
    }

    pub async fn report(&self, phase: RolloutPhase, message: &str) -> Result<()> {
        self.api.annotate(&[(PROGRESS, Some(self.progress(phase, message).annotation()))]).await
    }

    pub async fn answer(
        &self,
        phase: RolloutPhase,
        message: &str,
        state: Option<&NodeState>,
    ) -> Result<()> {
        self.api.answer(self.request, &self.progress(phase, message), state).await
    }

    pub async fn answer_failure(&self, problem: &Problem, state: Option<&NodeState>) -> Result<()> {
        let mut problem = problem.clone();
        if self.is_turn() && problem.kind == ErrorKind::WouldDelete {
            problem.fix =
                "Move those pods yourself, or allow it under the group's spec.drain.".into();
        }
        self.answer(self.outcome_of(&problem), &problem.one_line(), state).await
    }

    fn is_turn(&self) -> bool {
        matches!(Request::parse(self.request), Ok(Request::Turn(_)))
    }

    /// A group's turn comes again, so what says nothing about the change does not stop its rollout.
    pub fn outcome_of(&self, problem: &Problem) -> RolloutPhase {
        match problem.kind {
            ErrorKind::Cancelled => RolloutPhase::Cancelled,
            ErrorKind::Blocked | ErrorKind::WouldDelete | ErrorKind::Transient
                if self.is_turn() =>
            {
                RolloutPhase::Blocked
            }
            _ => RolloutPhase::Failed,
        }
    }

    /// Fails with [`ErrorKind::Cancelled`] if the request has been withdrawn.
    pub async fn confirm(&self) -> Result<()> {
        let now = self.api.node().await?.and_then(|mut node| node.annotations.remove(REQUEST));
        if now.as_deref() == Some(self.request) { Ok(()) } else { Err(withdrawn()) }
    }

    /// Fails with [`ErrorKind::Cancelled`] if a group no longer allows just what this drain goes by.
    pub async fn confirm_drain(&self, drain: &Drain) -> Result<()> {
        let Ok(Request::Turn(notice)) = Request::parse(self.request) else { return Ok(()) };
        let is_same = self.api.group(&notice.group).await?.is_some_and(|group| {
            group.may_delete() == drain.may_delete
                && group.termination_grace_period() == Ok(drain.on_blocked.grace_period())
        });
        if is_same {
            return Ok(());
        }
        Err(Problem { cause: "the group's rules for a drain have changed".into(), ..withdrawn() })
    }

    /// Resolves once the request has been withdrawn.
    pub async fn withdrawal(&self) -> Problem {
        loop {
            sleep(POLL).await;
            if let Err(problem) = self.confirm().await
                && problem.kind == ErrorKind::Cancelled
            {
                return problem;
            }
        }
    }
}

pub fn withdrawn() -> Problem {
    Problem::new("it was called off", "the request has been withdrawn", "The node works as before.")
        .with_kind(ErrorKind::Cancelled)
}
