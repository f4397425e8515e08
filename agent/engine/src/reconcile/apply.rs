//! Makes a plan's changes, and keeps count of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use model::plan::Change;
use model::resource::Kind;
use model::{ErrorKind, Problem, Result};
use tokio::sync::OnceCell;
use tracing::{Instrument, debug_span};

use super::report::{Failure, Report};
use super::schedule::run_in_order;
use crate::resources::Backend;

pub async fn apply_changes(
    backend: &impl Backend,
    changes: &[Change],
    change_timeout: Option<Duration>,
) -> Result<Report> {
    let kinds = changes.iter().map(|change| change.id.kind).filter(|kind| kind.is_batched());
    let batches: BTreeMap<Kind, OnceCell<Result<()>>> =
        kinds.map(|kind| (kind, OnceCell::new())).collect();
    let make = async |change: &Change| match (batches.get(&change.id.kind), &change.resource) {
        (Some(batch), _) => {
            let of_kind: Vec<_> =
                changes.iter().filter(|other| other.id.kind == change.id.kind).collect();
            let outcome = batch.get_or_init(|| backend.apply_batch(&of_kind)).await;
            outcome.clone().map(|()| true)
        }
        (None, Some(resource)) => backend.apply(change, resource).await,
        (None, None) => backend.revert(change).await.map(|()| true),
    };
    let report = RefCell::new(Report::default());
    let make_and_record = async |change: &Change| {
        let name = format!("{} {} {}", change.action, change.id.kind, change.id.name);
        let made = within(change_timeout, change, make(change));
        let outcome = made.instrument(debug_span!("step", name = %name)).await;
        record(&mut report.borrow_mut(), change, &outcome);
        outcome.map(drop)
    };
    let prefetch = async {
        backend.prefetch(changes).await;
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

async fn within(
    limit: Option<Duration>,
    change: &Change,
    work: impl Future<Output = Result<bool>>,
) -> Result<bool> {
    let limit = match limit {
        Some(limit) if change.id.kind.is_resumable() => limit,
        _ => return work.await,
    };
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
