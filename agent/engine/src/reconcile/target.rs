//! What a reconcile aims at, and which resources it leaves out.

use std::collections::BTreeSet;

use model::components::{self, Desired, Inputs};
use model::ledger::Ledger;
use model::plan::Change;
use model::resource::{Id, Observed, Resource, Spec};
use model::{Digest, Result, removal};

use super::policy::Policy;
use super::report::Failure;
use crate::resources::Observations;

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

pub fn desire(target: Target<'_>, ledger: &Ledger) -> Result<Desired> {
    Ok(match target {
        Target::Node(inputs) => {
            let mut desired = components::desire(inputs)?;
            desired.keep_directories(ledger, components::prunes_directories);
            desired
        }
        Target::Binary { digest, source } => components::desire_binary(digest, source, ledger),
        Target::Nothing { .. } => Desired::default(),
    })
}

/// What is left as it is, and is no drift.
pub fn held(desired: &Desired, observations: &Observations, policy: &Policy<'_>) -> BTreeSet<Id> {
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

pub fn unobserved(desired: &Desired, observations: &Observations) -> Vec<Failure> {
    let failure = |resource: &Resource| {
        let problem = observations.failed.get(&resource.id())?.clone();
        Some(Failure { id: resource.id(), problem, optional: resource.optional })
    };
    desired.resources.iter().filter_map(failure).collect()
}

/// Also defers the rest of each component that cannot go ahead without a deferred resource.
pub fn deferring(desired: &Desired, deferred: BTreeSet<Id>) -> Desired {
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
pub fn removals(ledger: &Ledger, keep_runtime: bool, held: &BTreeSet<Id>) -> Vec<Change> {
    let mut changes = removal::plan(ledger, keep_runtime);
    changes.retain(|change| !removal::is_last(&change.id) && !held.contains(&change.id));
    let mut previous = None;
    for change in &mut changes {
        change.after.extend(previous.replace(change.id.clone()));
    }
    changes
}
