//! Observes, plans, runs preflight, applies and commits.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use model::components::{self, Desired, Inputs};
use model::ledger::{LastKnownGood, Ledger};
use model::plan::{self, Change};
use model::resource::{Id, Kind, Observed, Resource, Spec};
use model::runtime::fragments;
use model::{Digest, ErrorKind, Problem, Result, removal};
use tokio::sync::OnceCell;
use tracing::{Instrument, debug_span};

use super::policy::{OnRefusal, Policy};
use super::report::{Failure, Report};
use super::schedule::run_in_order;
use crate::resources::{Backend, Observations, Refusals};
use crate::state::{ConvergeLock, StateDir, saved_config};

/// What the machine is to become.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Node(&'a Inputs),
    /// It runs the nodegraft binary at `source`, and is otherwise left as it is.
    Binary {
        digest: &'a Digest,
        source: &'a str,
    },
    /// What it was before, but for the daemon, which has to see the uninstall through.
    Nothing {
        keep_runtime: bool,
    },
}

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
        plan.changes = changes_toward(&deferring(&plan.desired, deferred));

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
            self.backend.ledger().update(|ledger| record_goal(ledger, inputs)).await?;
        }
        let mut report = self.apply_changes(plan).await?;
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

    async fn apply_changes(&self, plan: &Plan<'_>) -> Result<Report> {
        let changes = &plan.changes;
        let kinds = changes.iter().map(|change| change.id.kind).filter(|kind| kind.is_batched());
        let batches: BTreeMap<Kind, OnceCell<Result<()>>> =
            kinds.map(|kind| (kind, OnceCell::new())).collect();
        let make = async |change: &Change| match (batches.get(&change.id.kind), &change.resource) {
            (Some(batch), _) => {
                let of_kind: Vec<_> =
                    changes.iter().filter(|other| other.id.kind == change.id.kind).collect();
                let outcome = batch.get_or_init(|| self.backend.apply_batch(&of_kind)).await;
                outcome.clone().map(|()| true)
            }
            (None, Some(resource)) => self.backend.apply(change, resource).await,
            (None, None) => self.backend.revert(change).await.map(|()| true),
        };
        let report = RefCell::new(Report::default());
        let make_and_record = async |change: &Change| {
            let name = format!("{} {} {}", change.action, change.id.kind, change.id.name);
            let made = within(plan.change_timeout, change, make(change));
            let outcome = made.instrument(debug_span!("step", name = %name)).await;
            record(&mut report.borrow_mut(), change, &outcome);
            outcome.map(drop)
        };
        let prefetch = async {
            self.backend.prefetch(changes).await;
            std::future::pending().await
        };
        let scheduled = tokio::select! {
            biased;
            never = prefetch => never,
            outcome = run_in_order(changes, &make_and_record) => outcome,
        };
        let mut report = report.take();
        if report.failures.is_empty() {
            scheduled?;
        }
        report.applied.sort_by_key(|done| changes.iter().position(|change| change.id == done.id));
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
        let committed = last_known_good(inputs, before.as_ref()).or(before);
        store
            .update(|ledger| {
                ledger.reached = ledger.reached.max(Some(inputs.goal));
                ledger.last_known_good = committed;
            })
            .await
    }
}

fn desire(target: Target<'_>, ledger: &Ledger) -> Result<Desired> {
    Ok(match target {
        Target::Node(inputs) => {
            let mut desired = components::desire(inputs)?;
            desired.keep_directories(ledger);
            desired
        }
        Target::Binary { digest, source } => components::desire_binary(digest, source, ledger),
        Target::Nothing { .. } => Desired::default(),
    })
}

/// What is left as it is, and is no drift.
fn held(desired: &Desired, observations: &Observations, policy: &Policy<'_>) -> BTreeSet<Id> {
    let is_left = |resource: &&Resource| {
        let id = resource.id();
        match (observations.seen.get(&id), &resource.spec) {
            (None | Some(Observed::Absent), _) => false,
            _ if desired.kept_if_present.contains(&id) => true,
            _ if !policy.keep_edits.contains(&id) => false,
            (Some(Observed::File { digest, .. }), Spec::File { text, .. }) => {
                *digest != Digest::of(text.expose())
            }
            (seen, _) => matches!(seen, Some(Observed::Link(_))),
        }
    };
    let left = desired.resources.iter().filter(is_left).map(Resource::id);
    let unseen = observations.unknown.iter().chain(observations.failed.keys());
    left.chain(unseen.chain(&policy.held).cloned()).collect()
}

fn unobserved(desired: &Desired, observations: &Observations) -> Vec<Failure> {
    let failure = |resource: &Resource| {
        let problem = observations.failed.get(&resource.id())?.clone();
        Some(Failure { id: resource.id(), problem, optional: resource.optional })
    };
    desired.resources.iter().filter_map(failure).collect()
}

/// Also defers the rest of each component that cannot go ahead without a deferred resource.
fn deferring(desired: &Desired, deferred: BTreeSet<Id>) -> Desired {
    let mut narrowed = desired.clone();
    narrowed.held.extend(deferred);
    let waiting: BTreeSet<&str> = (desired.resources.iter())
        .filter(|resource| resource.holds_component && narrowed.held.contains(&resource.id()))
        .map(|resource| resource.component)
        .collect();
    let rest = desired.resources.iter().filter(|resource| waiting.contains(resource.component));
    narrowed.held.extend(rest.map(Resource::id));
    narrowed
}

/// Each waits for the one before it.
fn removals(ledger: &Ledger, keep_runtime: bool, held: &BTreeSet<Id>) -> Vec<Change> {
    let mut changes = removal::plan(ledger, keep_runtime);
    changes.retain(|change| !removal::is_last(&change.id) && !held.contains(&change.id));
    let mut previous = None;
    for change in &mut changes {
        change.after.extend(previous.replace(change.id.clone()));
    }
    changes
}

fn record_goal(ledger: &mut Ledger, inputs: &Inputs) {
    ledger.goal = ledger.goal.max(Some(inputs.goal));
    ledger.release.clone_from(&inputs.release);
    ledger.runtime.clone_from(&inputs.runtime);
    ledger.cluster = inputs.cluster.clone().or(ledger.cluster.take());
    ledger.profile = inputs.profile.clone().or(ledger.profile.take());
}

fn last_known_good(inputs: &Inputs, before: Option<&LastKnownGood>) -> Option<LastKnownGood> {
    let config = inputs.config.as_ref()?;
    let cluster = inputs.cluster.as_ref()?;
    let files = &inputs.facts.containerd_fragments;
    let is_routed = config.hubs.is_empty();
    Some(LastKnownGood {
        config: config.text.clone(),
        flags: config.flags.clone(),
        containerd_fragments: files.clone(),
        reads_drop_ins: inputs.reads_drop_ins
            || files.iter().any(|(path, _)| fragments::is_drop_in(path))
            || before.is_some_and(|last| last.reads_drop_ins),
        node_ip: if is_routed { inputs.node_ip(config, cluster).unwrap_or_default() } else { None },
    })
}

async fn within(
    limit: Option<Duration>,
    change: &Change,
    work: impl Future<Output = Result<bool>>,
) -> Result<bool> {
    let Some(limit) = limit else { return work.await };
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        Err(Problem::new(
            format!("cannot {} {}", change.action, change.id),
            format!("it has not finished in {} s", limit.as_secs()),
            "The other repairs go on, and this one is tried again. `nodegraft repair` waits for it longer.",
        ))
    })
}

fn record(report: &mut Report, change: &Change, outcome: &Result<bool>) {
    match outcome {
        Ok(was_needed) => {
            report.settled.insert(change.id.clone());
            if *was_needed {
                tracing::info!("{change}");
                report.applied.push(change.clone());
            }
        }
        Err(problem) => {
            let mut problem = problem.clone();
            if change.id.kind == Kind::Unit {
                problem.kind = ErrorKind::UnitFailed;
            }
            let optional = change.optional();
            report.failures.push(Failure { id: change.id.clone(), problem, optional });
        }
    }
}
