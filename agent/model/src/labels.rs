//! Keeps a change of the Node's labels from ending the pods that require them. kubelet admits
//! every pod again when it starts, and fails those that no longer fit.

use std::collections::BTreeMap;

use crate::components::Desired;
use crate::ledger::{Ledger, Prior};
use crate::plan::{self, Change};
use crate::resource::{Id, Kind, Observed, Spec};
use crate::workload::{self, Workload};
use crate::{Problem, Result};

type Labels = BTreeMap<String, String>;

/// The Node's labels once a reconcile has applied what is `desired`.
pub fn after_reconcile(now: &Labels, desired: &Desired, ledger: &Ledger) -> Labels {
    let observed =
        now.iter().map(|(key, value)| (Id::new(Kind::Label, key), Observed::Value(value.clone())));
    let changes = plan::plan(desired, &observed.collect(), ledger);
    let mut labels = now.clone();
    for change in changes.iter().filter(|change| change.id.kind == Kind::Label) {
        match new_value(change, ledger) {
            Some(value) => labels.insert(change.id.name.clone(), value.clone()),
            None => labels.remove(&change.id.name),
        };
    }
    labels
}

/// What a change makes of its label. A removal puts back the value from before our first change.
pub fn new_value<'a>(change: &'a Change, ledger: &'a Ledger) -> Option<&'a String> {
    if let Some(Spec::Label { value, .. }) = change.resource.as_ref().map(|wanted| &wanted.spec) {
        return Some(value);
    }
    match &ledger.entries.get(&change.id)?.prior {
        Prior::Label { value } => Some(value),
        _ => None,
    }
}

pub fn changed_keys<'a>(before: &'a Labels, after: &'a Labels) -> Vec<&'a str> {
    let all = before.keys().chain(after.keys().filter(|key| !before.contains_key(*key)));
    all.filter(|key| before.get(*key) != after.get(*key)).map(String::as_str).collect()
}

pub fn check_pods_fit(pods: &[Workload], before: &Labels, after: &Labels) -> Result<()> {
    let is_stranded = |pod: &&Workload| !pod.terminating && pod.fits(before) && !pod.fits(after);
    let stranded: Vec<_> = pods.iter().filter(is_stranded).collect();
    if stranded.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        "a change of the node's labels needs a drain",
        format!(
            "it changes {}, and kubelet would end the pods that require the old labels: {}",
            changed_keys(before, after).join(", "),
            workload::names(&stranded)
        ),
        "Keep the labels, or drain the node first.",
    ))
}
