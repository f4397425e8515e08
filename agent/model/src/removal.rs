//! The plan of an uninstall: which of the ledger's entries are reverted, and in which order.

use std::cmp::Reverse;

use crate::components::{self, RevertRule};
use crate::ledger::{Entry, Ledger, Prior};
use crate::plan::{Action, Change};
use crate::resource::{Id, Kind};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Order {
    /// While the runtime that holds them still runs.
    Images,
    Autostarts,
    Units,
    Rules,
    Files,
    /// What the files were part of, or kept in force.
    Software,
    Directories,
    ResumedUnits,
}

/// The changes, to be made one after the other.
pub fn plan(ledger: &Ledger, keep_runtime: bool) -> Vec<Change> {
    let mut ordered = Vec::new();
    for (id, entry) in &ledger.entries {
        if entry.prior == Prior::Same || (keep_runtime && is_runtime(id, entry)) {
            continue;
        }
        ordered.extend(order(id, entry).map(|order| (order, id, entry)));
    }
    // In reverse by name, a directory comes before its parent.
    ordered.sort_by_key(|&(order, id, _)| (is_last(id), order, Reverse(id)));
    ordered.into_iter().map(|(_, id, entry)| change(id, entry)).collect()
}

pub fn rule(id: &Id) -> Option<&'static RevertRule> {
    components::revert_rule(id).map(|(_, rule)| rule)
}

/// What lets a boot finish the uninstall, and so goes last.
pub fn is_last(id: &Id) -> bool {
    rule(id).is_some_and(|rule| rule.is_last)
}

/// Whether a unit is restarted with its earlier settings, and not stopped.
pub fn resumes(id: &Id, prior: &Prior) -> bool {
    *prior == Prior::Running && rule(id).is_some_and(|rule| rule.resumes)
}

fn is_runtime(id: &Id, entry: &Entry) -> bool {
    let by_rule = components::revert_rule(id).map(|(component, _)| component);
    let by_entry = components::named(&entry.component);
    by_rule.into_iter().chain(by_entry).any(|component| component.is_runtime)
}

/// `None` for what stays.
fn order(id: &Id, entry: &Entry) -> Option<Order> {
    Some(match id.kind {
        Kind::Package | Kind::Module if rule(id).is_none() => return None,
        Kind::Label | Kind::Packages | Kind::PackagedBinary => return None,
        Kind::Image => Order::Images,
        Kind::Autostart => Order::Autostarts,
        Kind::Unit if resumes(id, &entry.prior) => Order::ResumedUnits,
        Kind::Unit => Order::Units,
        Kind::Tunnel
        | Kind::FirewallPolicy
        | Kind::FirewallPort
        | Kind::FirewallRule
        | Kind::FirewallTrust
        | Kind::SwapLines => Order::Rules,
        Kind::File => Order::Files,
        Kind::Archive
        | Kind::Package
        | Kind::PackageSet
        | Kind::Account
        | Kind::Swap
        | Kind::Sysctl
        | Kind::Module
        | Kind::ModuleBlacklist => Order::Software,
        Kind::Directory => Order::Directories,
    })
}

fn change(id: &Id, entry: &Entry) -> Change {
    let is_added = entry.prior == Prior::Absent
        || matches!(id.kind, Kind::Unit | Kind::Package | Kind::PackageSet);
    let (action, reason) = if resumes(id, &entry.prior) {
        (Action::Restart, "with its earlier settings")
    } else if is_added {
        (Action::Remove, "nodegraft added it")
    } else {
        (Action::Update, "back to what it was")
    };
    Change { action, restarts: None, ..Change::removal(id, entry, reason) }
}
