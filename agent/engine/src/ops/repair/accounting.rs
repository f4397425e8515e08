//! Turns a plan and its outcome into the node's health and the history of its repairs.

use std::collections::BTreeSet;

use jiff::Timestamp;
use model::Problem;
use model::health::Health;
use model::plan::Step;
use model::repair::History;
use model::resource::{Id, Kind};

use crate::reconcile::{Plan, Report};

/// What a reconcile shows about the inputs that it has run with.
pub enum Services {
    Up,
    Failed(Problem),
    /// A start or a restart that the node needs was held back.
    NotTried,
}

impl Services {
    pub fn after(plan: &Plan<'_>, report: &Report) -> Self {
        if let Some(failure) = report.failures.iter().find(|failure| failure.id.kind == Kind::Unit)
        {
            return Self::Failed(failure.problem.clone());
        }
        let mut needed = (plan.drift.iter())
            .filter(|change| change.id.kind == Kind::Unit && change.optional().is_none());
        if needed.all(|change| report.settled.contains(&change.id)) {
            Self::Up
        } else {
            Self::NotTried
        }
    }
}

/// For a plan that is not applied, with the failures of earlier tries.
pub fn record_plan(plan: &Plan<'_>, history: &History, health: &mut Health) {
    health.drift = plan.drift.iter().map(Step::from).collect();
    add(health, &plan.desired.contested);
    for change in &plan.drift {
        add(
            health,
            plan.refusals.get(&change.id).into_iter().chain(history.failures.get(&change.id)),
        );
    }
    add(health, plan.unobserved.iter().map(|failure| &failure.problem));
}

pub fn record_outcome(
    plan: &Plan<'_>,
    report: &Report,
    history: &mut History,
    health: &mut Health,
) {
    add(health, &plan.desired.contested);
    for change in &plan.drift {
        if let Some(refusal) = plan.refusals.get(&change.id) {
            add(health, [refusal].into_iter().chain(history.failures.get(&change.id)));
        }
    }
    add(health, report.failures.iter().map(|failure| &failure.problem));
    health.repaired.extend(report.applied.iter().map(Step::from));
    let unsettled = plan.drift.iter().filter(|change| !report.settled.contains(&change.id));
    health.drift = unsettled.map(Step::from).collect();

    for change in &report.applied {
        *history.totals.entry(change.id.kind.to_string()).or_default() += 1;
    }
    let is_deferred = |id: &Id| {
        plan.drift.iter().any(|change| change.id == *id)
            && !plan.changes().iter().any(|change| change.id == *id)
    };
    history.failures.retain(|id, _| is_deferred(id));
    for failure in &report.failures {
        history.failures.insert(failure.id.clone(), failure.problem.clone());
    }
}

/// Counts toward the backoff what was repaired for its own sake, and the costly tries that failed.
pub fn count_repairs(report: &Report, history: &mut History, now: Timestamp) {
    let repaired = report.applied.iter().filter(|change| !change.follows).map(|change| &change.id);
    let failed = report.failures.iter().map(|failure| &failure.id).filter(|id| id.kind.is_costly());
    for id in repaired.chain(failed).collect::<BTreeSet<_>>() {
        history.count(id, now);
    }
}

fn add<'a>(health: &mut Health, problems: impl IntoIterator<Item = &'a Problem>) {
    for problem in problems {
        if !health.problems.contains(problem) {
            health.problems.push(problem.clone());
        }
    }
}
