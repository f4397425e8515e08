//! What a verb lets the reconciler do.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use model::Result;
use model::ledger::Ledger;
use model::plan::{Action, Change};
use model::repair::History;
use model::resource::{Id, Kind};

#[derive(Default)]
pub struct Policy<'a> {
    /// A change outside it is drift, and is not made.
    pub scope: Scope,
    /// These stay as they are, and are no drift.
    pub held: BTreeSet<Id>,
    /// These files are written where they are missing. Other content is their editor's, and no drift.
    pub keep_edits: BTreeSet<Id>,
    /// These units may be started, but not restarted.
    pub no_restart: BTreeSet<Id>,
    pub backoff: Option<Backoff<'a>>,
    pub on_refusal: OnRefusal,
    /// Leaves it to the caller to see that restarted services come up.
    pub skip_verify: bool,
    /// A change that takes longer is given up, so that the next reconcile is not kept waiting.
    pub change_timeout: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    All,
    /// What the machine needs to be a node.
    Required,
    Optional,
    Components(&'static [&'static str]),
    WithoutKinds(&'static [Kind]),
}

/// What becomes of a plan when preflight refuses one of its changes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum OnRefusal {
    /// Nothing is changed.
    #[default]
    Abort,
    /// The other changes are made.
    Defer,
}

/// Refuses the changes that keep recurring.
#[derive(Clone, Copy)]
pub struct Backoff<'a> {
    pub history: &'a History,
    pub now: Timestamp,
}

impl Policy<'_> {
    pub(super) fn covers(&self, change: &Change, ledger: &Ledger) -> bool {
        if change.action == Action::Restart && self.no_restart.contains(&change.id) {
            return false;
        }
        match self.scope {
            Scope::All => true,
            Scope::Required => change.optional().is_none(),
            Scope::Optional => change.optional().is_some(),
            Scope::Components(names) => {
                component_of(change, ledger).is_some_and(|name| names.contains(&name))
            }
            Scope::WithoutKinds(kinds) => !kinds.contains(&change.id.kind),
        }
    }
}

fn component_of<'a>(change: &'a Change, ledger: &'a Ledger) -> Option<&'a str> {
    match &change.resource {
        Some(resource) => Some(resource.component),
        None => Some(&ledger.entries.get(&change.id)?.component),
    }
}

impl Backoff<'_> {
    pub(super) fn check(&self, change: &Change, plan: &[Change]) -> Result<()> {
        // A unit gets another chance when one of its files does.
        let has_new_file = change.id.kind == Kind::Unit
            && plan.iter().any(|other| {
                other.restarts.as_ref() == Some(&change.id.name)
                    && self.history.allows(&other.id, self.now).is_ok()
            });
        if has_new_file { Ok(()) } else { self.history.allows(&change.id, self.now) }
    }
}
