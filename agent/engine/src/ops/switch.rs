//! Moves a node from one set of versions and settings to another: an upgrade, or a rollback.

use std::collections::BTreeSet;

use model::Result;
use model::components::{self, Inputs};
use model::resource::{Id, Kind, Resource};

use crate::discover::Discovered;
use crate::reconcile::{OnRefusal, Policy, Reconciler, Scope, Target};
use crate::resources::Backend;
use crate::state::{ConvergeLock, StateDir};

pub fn policy() -> Policy<'static> {
    Policy { scope: Scope::Required, on_refusal: OnRefusal::Defer, ..Policy::default() }
}

/// Fails for a unit, or for a resource that differs on the `other` side. Other drift that cannot be
/// put right is left to repair, since it is no better there.
pub async fn to(
    state: &StateDir,
    lock: &ConvergeLock,
    node: &Discovered<impl Backend>,
    other: Option<&Inputs>,
    mut policy: Policy<'_>,
) -> Result<()> {
    let affected = differing(&node.inputs, other);
    let reconciler = Reconciler::new(&node.backend);
    let fatal = loop {
        let mut failures =
            reconciler.run(lock, Target::Node(&node.inputs), &policy).await?.failures;
        failures.retain(|failure| failure.optional.is_none() && !policy.held.contains(&failure.id));
        let is_fatal = |id: &Id| id.kind == Kind::Unit || affected.contains(id);
        let fatal = failures.iter().find(|failure| is_fatal(&failure.id));
        if fatal.is_some() || failures.is_empty() {
            break fatal.map(|failure| failure.problem.clone());
        }
        // What has waited for these is tried next.
        for failure in failures {
            tracing::warn!("going on in spite of drift: {}", failure.problem.one_line());
            policy.held.insert(failure.id);
        }
    };
    // Whatever has failed, repair must go on from this side and not from the other.
    reconciler.commit(lock, state, &node.inputs).await?;
    fatal.map_or(Ok(()), Err)
}

fn differing(side: &Inputs, other: Option<&Inputs>) -> BTreeSet<Id> {
    // A side that cannot be planned must not keep the rollback from the other.
    let resources = |inputs| components::desire(inputs).unwrap_or_default().resources;
    let here = resources(side);
    let there = other.map(resources).unwrap_or_default();
    let differs = |resource: &&Resource| !(here.contains(resource) && there.contains(resource));
    here.iter().chain(&there).filter(differs).map(Resource::id).collect()
}
