//! Observes, plans, runs preflight, applies and commits.

use std::collections::BTreeSet;
use std::time::Duration;

use model::components::{Desired, Inputs};
use model::ledger::{LastKnownGood, Ledger};
use model::plan::{self, Change};
use model::{ErrorKind, Result};
use tracing::{Instrument, debug_span};

use super::apply::apply_changes;
use super::policy::{OnRefusal, Policy};
use super::report::{Failure, Report};
use super::target::{Target, deferring, desire, held, removals, unobserved};
use crate::resources::{Backend, Refusals};
use crate::state::{ConvergeLock, StateDir, saved_config};

/// Only [`Reconciler::plan`] makes one, so nothing is applied without preflight.
pub struct Plan<'a> {
    pub desired: Desired,
    /// All that differs from the target.
    pub drift: Vec<Change>,
    /// Why some of that may not be changed now.
    pub refusals: Refusals,
    /// The resources that could not be observed.
    pub unobserved: Vec<Failure>,
    changes: Vec<Change>,
    target: Target<'a>,
    skip_verify: bool,
    change_timeout: Option<Duration>,
}

impl Plan<'_> {
    /// What [`Reconciler::apply`] would do.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }
}

pub struct Reconciler<'a, B> {
    backend: &'a B,
}

impl<'a, B: Backend> Reconciler<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend }
    }

    pub async fn run(
        &self,
        lock: &ConvergeLock,
        target: Target<'_>,
        policy: &Policy<'_>,
    ) -> Result<Report> {
        self.apply(lock, &self.plan(target, policy).await?).await
    }

    /// Changes nothing, and needs no lock.
    pub async fn plan<'t>(&self, target: Target<'t>, policy: &Policy<'_>) -> Result<Plan<'t>> {
        let ledger = self.backend.ledger().read(Ledger::clone);
        let mut plan = Plan {
            desired: desire(target, &ledger)?,
            drift: Vec::new(),
            refusals: Refusals::new(),
            unobserved: Vec::new(),
            changes: Vec::new(),
            target,
            skip_verify: policy.skip_verify,
            change_timeout: policy.change_timeout,
        };
        let observations = self
            .backend
            .observe(&plan.desired)
            .instrument(debug_span!("step", name = "plan"))
            .await?;
        let held = held(&plan.desired, &observations, policy);
        plan.desired.held.extend(held);
        plan.unobserved = unobserved(&plan.desired, &observations);
        let changes_toward = |desired: &Desired| match target {
            Target::Nothing { keep_runtime } => removals(&ledger, keep_runtime, &desired.held),
            _ => plan::plan(desired, &observations.seen, &ledger),
        };
        plan.drift = changes_toward(&plan.desired);

        plan.refusals = self.backend.preflight(&plan.desired, &plan.drift).await;
        let mut deferred = BTreeSet::new();
        for change in &plan.drift {
            if let Some(Err(refusal)) =
                policy.backoff.map(|backoff| backoff.check(change, &plan.drift))
            {
                plan.refusals.entry(change.id.clone()).or_insert(refusal);
            }
            let is_covered = policy.covers(change, &ledger);
            match plan.refusals.get(&change.id) {
                Some(refusal) if is_covered && policy.on_refusal == OnRefusal::Abort => {
                    return Err(refusal.clone());
                }
                None if is_covered => {}
                _ => drop(deferred.insert(change.id.clone())),
            }
        }
        let narrowed = deferring(&plan.desired, deferred);
        plan.changes = if narrowed.held == plan.desired.held {
            plan.drift.clone()
        } else {
            changes_toward(&narrowed)
        };

        if policy.on_refusal == OnRefusal::Abort {
            if let Some(failure) = plan.unobserved.iter().find(|failure| failure.optional.is_none())
            {
                return Err(failure.problem.clone());
            }
            self.backend.wait_until_free(&plan.changes).await?;
        }
        Ok(plan)
    }

    /// A failure holds back only the changes that wait for it.
    pub async fn apply(&self, _lock: &ConvergeLock, plan: &Plan<'_>) -> Result<Report> {
        if let Target::Node(inputs) = plan.target {
            self.backend.ledger().update(|ledger| inputs.record_goal(ledger)).await?;
        }
        let mut report = apply_changes(self.backend, &plan.changes, plan.change_timeout).await?;
        if let Err(problem) = self.backend.finish().await {
            // What is left stays owed, and a change that has failed says more.
            if report.failures.is_empty() {
                return Err(problem);
            }
        }
        if !plan.skip_verify {
            for resource in report.applied.iter().filter_map(|change| change.resource.as_ref()) {
                if let Err(problem) = self.backend.verify(resource).await {
                    let problem = problem.with_kind(ErrorKind::UnitFailed);
                    let optional = resource.optional;
                    report.failures.push(Failure { id: resource.id(), problem, optional });
                }
            }
        }
        report.failures.extend(plan.unobserved.iter().cloned());
        Ok(report)
    }

    /// Records that the goal is reached, and makes these inputs the last known good ones.
    pub async fn commit(
        &self,
        _lock: &ConvergeLock,
        state: &StateDir,
        inputs: &Inputs,
    ) -> Result<()> {
        let store = self.backend.ledger();
        let before = store.read(|ledger| ledger.last_known_good.clone());
        if let (Some(config), Some(snapshot)) = (&inputs.config, self.backend.node_snapshot()) {
            let is_same =
                |last: &LastKnownGood| last.config == config.text && last.flags == config.flags;
            if !before.as_ref().is_some_and(is_same) {
                let earlier = store.read(saved_config::last_known_good);
                state.record_taint_edit(earlier.as_ref(), config, snapshot)?;
            }
        }
        self.backend.persist()?;
        let committed = inputs.as_last_known_good(before.as_ref()).or(before);
        store
            .update(|ledger| {
                ledger.reached = ledger.reached.max(Some(inputs.goal));
                ledger.last_known_good = committed;
            })
            .await
    }
}
