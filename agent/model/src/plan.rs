//! The difference between what is desired, what is observed and what we own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::Digest;
use crate::ledger::Ledger;
use crate::recipes::Desired;
use crate::resource::{Id, Kind, Observed, Resource, Spec};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Create,
    Update,
    Remove,
    Install,
    Enable,
    Disable,
    Start,
    Restart,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    pub action: Action,
    pub id: Id,
    /// Never quotes a file's text, which may be secret.
    pub reason: String,
    /// What to bring about. A removal has none.
    pub resource: Option<Resource>,
    /// The changes of this plan that must succeed first.
    pub after: BTreeSet<Id>,
    pub restarts: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.action, self.id, self.reason)
    }
}

/// Lists the changes, each after those that it waits for. A resource that has no observation
/// counts as absent.
pub fn plan(desired: &Desired, observed: &BTreeMap<Id, Observed>, ledger: &Ledger) -> Vec<Change> {
    let mut changes = removals(desired, ledger);
    let change = |resource: &Resource, (action, reason)| Change {
        action,
        id: resource.id(),
        reason,
        resource: Some(resource.clone()),
        after: resource.needs.iter().cloned().collect(),
        restarts: resource.restarts.map(str::to_owned),
    };
    let mut healthy_units = Vec::new();
    for resource in &desired.resources {
        let seen = observed.get(&resource.id()).unwrap_or(&Observed::Absent);
        match difference(&resource.spec, seen, ledger) {
            Some(difference) => changes.push(change(resource, difference)),
            None if resource.id().kind == Kind::Unit => healthy_units.push(resource),
            None => {}
        }
    }
    for resource in healthy_units {
        let unit = resource.id().name;
        let cause = changes.iter().find(|change| change.restarts.as_ref() == Some(&unit));
        let reason = match cause {
            Some(cause) => format!("{} changes", cause.id.name),
            None if ledger.restarts_owed.contains(&unit) => "owed from an earlier run".into(),
            None => continue,
        };
        changes.push(change(resource, (Action::Restart, reason)));
    }
    ordered(linked(changes))
}

/// What we own and no longer want. Only settings go: software, and whatever belongs to a recipe
/// that is pending or outside this verb's scope, stays.
fn removals(desired: &Desired, ledger: &Ledger) -> Vec<Change> {
    let wanted: BTreeSet<Id> = desired.resources.iter().map(Resource::id).collect();
    let unwanted = ledger.entries.iter().filter(|(id, entry)| {
        matches!(id.kind, Kind::File | Kind::SwapLines | Kind::Label)
            && entry.part_of.is_none()
            && desired.complete.contains(&entry.recipe.as_str())
            && !wanted.contains(id)
    });
    unwanted
        .map(|(id, entry)| Change {
            action: Action::Remove,
            id: id.clone(),
            reason: "no longer configured".into(),
            resource: None,
            after: BTreeSet::new(),
            restarts: entry.restarts.clone(),
        })
        .collect()
}

fn difference(spec: &Spec, seen: &Observed, ledger: &Ledger) -> Option<(Action, String)> {
    let lacking =
        |action, reason: &str| (*seen != Observed::Present).then(|| (action, reason.into()));
    match spec {
        Spec::File { text, mode, .. } => file(seen, Some(&Digest::of(text.expose())), *mode),
        Spec::Agent { digest, .. } => file(seen, Some(digest), 0o755),
        Spec::Program { download, .. } => {
            file(seen, ledger.verified_digest(&spec.id(), &download.url), 0o755)
        }
        Spec::Link { target, .. } => match seen {
            Observed::Link(actual) if actual == target => None,
            Observed::Absent => Some((Action::Create, format!("a link to {target}"))),
            _ => Some((Action::Update, format!("not a link to {target}"))),
        },
        Spec::Archive { directory, download, .. } => {
            let id = spec.id();
            let (Observed::Members(members), Some(_)) =
                (seen, ledger.verified_digest(&id, &download.url))
            else {
                return Some((Action::Install, format!("into {directory}")));
            };
            ledger.members(&id).find_map(|(member, entry)| {
                let seen = members.get(&member.name).unwrap_or(&Observed::Absent);
                let (_, reason) = file(seen, entry.digest.as_ref(), entry.mode.unwrap_or(0o755))?;
                Some((Action::Update, format!("{}: {reason}", member.name)))
            })
        }
        Spec::Packages(packages) => {
            let missing = match seen {
                Observed::Outstanding(missing) => missing.clone(),
                _ => packages.iter().map(|package| package.name.clone()).collect(),
            };
            (!missing.is_empty()).then(|| (Action::Install, missing.join(", ")))
        }
        Spec::SwapOff => match seen {
            Observed::Outstanding(areas) if areas.is_empty() => None,
            Observed::Outstanding(areas) => {
                Some((Action::Disable, format!("in use: {}", areas.join(", "))))
            }
            _ => Some((Action::Disable, "may be in use".into())),
        },
        Spec::Sysctl { value, .. } | Spec::Label { value, .. } => match seen {
            Observed::Value(actual) if actual == value => None,
            Observed::Value(actual) => Some((Action::Update, format!("{actual:?} to {value:?}"))),
            _ => Some((Action::Create, format!("{value:?}"))),
        },
        Spec::SwapLinesOff { .. } => lacking(Action::Disable, "swap would return at boot"),
        Spec::Account(_) => lacking(Action::Create, "missing"),
        Spec::Module(_) => lacking(Action::Enable, "not loaded"),
        Spec::OpenPort { .. } => lacking(Action::Create, "closed"),
        Spec::Image(_) => lacking(Action::Install, "not in containerd"),
        Spec::Autostart(_) => lacking(Action::Enable, "does not start at boot"),
        Spec::Running { .. } => lacking(Action::Start, "not running"),
    }
}

fn file(seen: &Observed, wanted: Option<&Digest>, wanted_mode: u32) -> Option<(Action, String)> {
    let reason = match seen {
        Observed::Absent => return Some((Action::Create, "missing".into())),
        Observed::File { .. } if wanted.is_none() => "not verified yet".into(),
        Observed::File { digest, .. } if Some(digest) != wanted => "content differs".into(),
        Observed::File { mode, .. } if *mode != wanted_mode => {
            format!("mode {mode:04o} to {wanted_mode:04o}")
        }
        Observed::File { .. } => return None,
        _ => "not a regular file".into(),
    };
    Some((Action::Update, reason))
}

/// Turns `before` and `restarts` into `after`, and drops waits for what is already in place.
fn linked(mut changes: Vec<Change>) -> Vec<Change> {
    let planned: BTreeSet<Id> = changes.iter().map(|change| change.id.clone()).collect();
    let mut edges = Vec::new();
    for change in &changes {
        let before = change.resource.iter().flat_map(|resource| resource.before.iter().cloned());
        let later = before.chain(change.restarts.as_deref().map(Id::unit));
        edges.extend(later.map(|later| (change.id.clone(), later)));
    }
    for change in &mut changes {
        let earlier = edges.iter().filter(|(_, later)| *later == change.id);
        change.after.extend(earlier.map(|(earlier, _)| earlier.clone()));
        change.after.retain(|id| planned.contains(id));
    }
    changes
}

fn ordered(mut waiting: Vec<Change>) -> Vec<Change> {
    let mut done: Vec<Change> = Vec::new();
    let free = |change: &Change, done: &[Change]| {
        change.after.iter().all(|id| done.iter().any(|earlier| earlier.id == *id))
    };
    while let Some(next) = waiting.iter().position(|change| free(change, &done)) {
        done.push(waiting.remove(next));
    }
    // Changes that wait for each other stay in the plan, where the engine reports them.
    done.extend(waiting);
    done
}
