//! The difference between what is desired, what is observed and what we own.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::Digest;
use crate::components::{self, Desired, Prune};
use crate::ledger::{Entry, Ledger};
use crate::resource::{Id, Kind, Observed, Resource, Spec};
pub use crate::step::Step;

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
    /// What to apply. A removal has none.
    pub resource: Option<Resource>,
    /// The changes of this plan that must succeed first.
    pub after: BTreeSet<Id>,
    pub restarts: Option<String>,
    /// A restart that only follows from other changes.
    pub follows: bool,
}

impl Change {
    /// The feature that the node lacks without this change, if it is a node all the same.
    pub fn optional(&self) -> Option<&'static str> {
        self.resource.as_ref()?.optional
    }

    pub fn removal(id: &Id, entry: &Entry, reason: &str) -> Self {
        Self {
            action: Action::Remove,
            id: id.clone(),
            reason: reason.into(),
            resource: None,
            after: BTreeSet::new(),
            restarts: entry.restarts.clone(),
            follows: false,
        }
    }
}

impl From<&Change> for Step {
    fn from(change: &Change) -> Self {
        Self {
            action: change.action.to_string(),
            kind: change.id.kind.to_string(),
            name: change.id.name.clone(),
            reason: change.reason.clone(),
            restarts: change.restarts.clone(),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Step::from(self).fmt(f)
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
        follows: false,
    };
    let mut healthy_units = Vec::new();
    for resource in
        desired.resources.iter().filter(|resource| !desired.held.contains(&resource.id()))
    {
        let seen = observed.get(&resource.id()).unwrap_or(&Observed::Absent);
        match difference(&resource.spec, seen, ledger) {
            Some(difference) => changes.push(change(resource, difference)),
            None if resource.id().kind == Kind::Unit => healthy_units.push(resource),
            None => {}
        }
    }
    for resource in healthy_units {
        let unit = resource.id().name;
        let cause = changes.iter().find(|change| {
            let outdates = |resource: &Resource| resource.outdates(ledger).contains(&unit.as_str());
            change.restarts.as_ref() == Some(&unit)
                || change.resource.as_ref().is_some_and(outdates)
        });
        let reason = match cause {
            Some(cause) => format!("{} changes", cause.id.name),
            None if ledger.restarts_owed.contains(&unit) => "owed from an earlier run".into(),
            None => continue,
        };
        changes.push(Change { follows: true, ..change(resource, (Action::Restart, reason)) });
    }
    ordered(linked(changes))
}

/// What we own and no longer want, as far as its component prunes that. Whatever belongs to a
/// component that is pending or out of scope stays.
fn removals(desired: &Desired, ledger: &Ledger) -> Vec<Change> {
    let wanted: BTreeSet<Id> = desired.resources.iter().map(Resource::id).collect();
    let is_pruned = |kind: Kind, prune: Prune| match kind {
        Kind::File | Kind::Archive | Kind::SwapLines | Kind::Label => true,
        Kind::Unit | Kind::Autostart => prune == Prune::SettingsAndUnits,
        Kind::Directory => prune == Prune::SettingsAndDirectories,
        Kind::FirewallPort | Kind::FirewallTrust | Kind::FirewallPolicy => true,
        // No rule is wanted of a firewall that does not run.
        Kind::FirewallRule => wanted.iter().any(|id| id.kind == kind),
        _ => false,
    };
    let unwanted = ledger.entries.iter().filter(|(id, entry)| {
        let Some(component) = components::named(&entry.component) else { return false };
        is_pruned(id.kind, component.prune)
            && desired.complete.contains(&component.name)
            && !wanted.contains(entry.part_of.as_ref().unwrap_or(id))
            && !desired.held.contains(id)
    });
    let removal = |(id, entry)| {
        let within = unwanted.clone().map(|(other, _)| other).filter(|other| other.is_below(id));
        let after = within.cloned().collect();
        Change { after, ..Change::removal(id, entry, "no longer configured") }
    };
    unwanted.clone().map(removal).collect()
}

fn difference(spec: &Spec, seen: &Observed, ledger: &Ledger) -> Option<(Action, String)> {
    let lacking =
        |action, reason: &str| (*seen != Observed::Present).then(|| (action, reason.into()));
    match spec {
        Spec::File { text, mode, .. } => file(seen, Some(&Digest::of(text.expose())), *mode),
        Spec::Agent { digest, .. } => file(seen, Some(digest), 0o755).or_else(|| {
            // Repair keeps the build that the ledger names, and would put that one back.
            let recorded = ledger.entries.get(&spec.id())?.digest.as_ref()?;
            (recorded != digest).then(|| (Action::Update, "replaced by another build".into()))
        }),
        Spec::Binary { download, .. } => {
            let id = spec.id();
            let url = ledger.entries.get(&id).and_then(Entry::url);
            match seen {
                Observed::File { .. } if url.is_some_and(|url| url != download.url) => {
                    Some((Action::Update, "another version".into()))
                }
                _ => file(seen, ledger.verified_digest(&id, &download.url), 0o755),
            }
        }
        Spec::Key { url, .. } => file(seen, ledger.verified_digest(&spec.id(), url), 0o644),
        Spec::PackageSet(set) => {
            lacking(Action::Install, &set.alternatives.first()?.packages.join(", "))
        }
        Spec::ModuleBlacklist { reason, .. } => lacking(Action::Disable, reason),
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
        Spec::PackagedBinary(_) => lacking(Action::Update, "not known to be intact"),
        Spec::Account(_) => lacking(Action::Create, "missing"),
        Spec::Module(_) => lacking(Action::Enable, "not loaded"),
        Spec::OpenPort { .. } => lacking(Action::Create, "closed"),
        Spec::Image { .. } => lacking(Action::Install, "not in containerd"),
        Spec::Autostart(_) => lacking(Action::Enable, "does not start at boot"),
        Spec::Running { .. } => match seen {
            Observed::Unhealthy(sign) => Some((Action::Restart, sign.clone())),
            _ => lacking(Action::Start, "not running"),
        },
        Spec::Chains(_) | Spec::Tunnel(_) => match seen {
            Observed::Outstanding(lost) if lost.is_empty() => None,
            Observed::Outstanding(lost) => {
                Some((Action::Update, format!("lacks {}", lost.join(", "))))
            }
            _ => Some((Action::Create, "missing".into())),
        },
        Spec::Directory { mode, .. } => match seen {
            Observed::Directory { mode: actual } if actual & 0o702 != 0o700 => {
                Some((Action::Update, format!("mode {actual:04o} to {mode:04o}")))
            }
            _ => None,
        },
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
        Observed::File { owner: 0, .. } => return None,
        Observed::File { owner, .. } => format!("owned by user {owner}"),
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
    let first = first_ids(&changes);
    for later in changes.iter_mut().filter(|change| !first.contains(&change.id)) {
        later.after.extend(first.iter().cloned());
    }
    changes
}

/// The changes that come before all others, with whatever they wait for.
fn first_ids(changes: &[Change]) -> BTreeSet<Id> {
    let is_first =
        |change: &&Change| change.resource.as_ref().is_some_and(|resource| resource.first);
    let mut pending = Vec::from_iter(changes.iter().filter(is_first));
    let mut first = BTreeSet::new();
    while let Some(change) = pending.pop() {
        if first.insert(change.id.clone()) {
            pending.extend(changes.iter().filter(|other| change.after.contains(&other.id)));
        }
    }
    first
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
