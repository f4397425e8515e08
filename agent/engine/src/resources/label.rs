//! The Node's labels. A plan's changes of them are checked and made together.

use std::collections::{BTreeMap, BTreeSet};

use model::components::{self, Desired, Inputs};
use model::ledger::{Entry, Ledger, Prior};
use model::plan::Change;
use model::resource::{Id, Kind, Observed, Resource};
use model::{Problem, Result, labels};

use super::backend::Refusals;
use super::context::HostContext;
use crate::state::saved_config;

const UNKNOWN: &str = "cannot tell whether pods require the node's labels";

struct Conflict {
    labels: Vec<Id>,
    problem: Problem,
}

pub fn observe(context: &HostContext, key: &str) -> Result<Observed> {
    let value = context.access()?.node().and_then(|node| node.labels.get(key));
    Ok(value.cloned().map_or(Observed::Absent, Observed::Value))
}

/// All labels, while there is no Node to change. kubelet gives a new one its labels.
pub fn unknown(context: &HostContext, desired: &Desired) -> BTreeSet<Id> {
    let Some(access) = &context.access else { return BTreeSet::new() };
    context.ledger.read(|ledger| {
        let is_gone = access.node().is_none() && ledger.has_joined();
        if access.snapshot.is_ok() && !is_gone {
            return BTreeSet::new();
        }
        let ids = ledger.entries.keys().cloned().chain(desired.resources.iter().map(Resource::id));
        ids.filter(|id| id.kind == Kind::Label).collect()
    })
}

/// Refuses the changes that running pods would not survive.
pub async fn preflight(context: &HostContext, desired: &Desired, changes: &[Change]) -> Refusals {
    if changes.iter().any(|change| change.id.kind == Kind::Label)
        && let Some(Conflict { labels, problem }) = conflict(context, desired).await
    {
        return labels.into_iter().map(|id| (id, problem.clone())).collect();
    }
    Refusals::new()
}

/// Refuses new inputs whose labels running pods would not survive.
///
/// Without the API server that cannot be told, and such a change cannot wait for later either:
/// kubelet sets the topology labels itself when it starts.
pub async fn check_pods_survive(context: &HostContext, inputs: &Inputs) -> Result<()> {
    if let Some(Err(outage)) = context.access.as_ref().map(|access| &access.snapshot)
        && let Some(before) = context.ledger.read(saved_config::last_known_good)
        && let Some(after) = &inputs.config
        && before.labels.iter().any(|(key, value)| after.labels.get(key) != Some(value))
    {
        return Err(outage.clone().during(UNKNOWN));
    }
    let conflict = conflict(context, &components::desire(inputs)?).await;
    conflict.map_or(Ok(()), |conflict| Err(conflict.problem))
}

/// Pods are listed only if a label would change.
async fn conflict(context: &HostContext, desired: &Desired) -> Option<Conflict> {
    let access = context.access.as_ref()?;
    let before = &access.node()?.labels;
    let after = context.ledger.read(|ledger| labels::after_reconcile(before, desired, ledger));
    if after == *before {
        return None;
    }
    let problem = match access.api.workloads().await {
        Ok(pods) => labels::check_pods_fit(&pods, before, &after).err()?,
        Err(problem) => problem.during(UNKNOWN),
    };
    let keys = labels::changed_keys(before, &after).into_iter();
    Some(Conflict { labels: keys.map(|key| Id::new(Kind::Label, key)).collect(), problem })
}

/// In one request, so that the Node never has only some of the changes.
pub async fn apply_and_revert(context: &HostContext, changes: &[&Change]) -> Result<()> {
    let access = context.access()?;
    let claim = |ledger: &mut Ledger| {
        for change in changes {
            let Some(resource) = &change.resource else { continue };
            let value = access.node().and_then(|node| node.labels.get(&change.id.name)).cloned();
            let prior = value.map_or(Prior::Absent, |value| Prior::Label { value });
            ledger.claim(change.id.clone(), Entry::for_resource(resource, prior));
        }
    };
    context.ledger.update(claim).await?;
    let values: BTreeMap<_, _> = context.ledger.read(|ledger| {
        let value = |change| labels::new_value(change, ledger).cloned();
        changes.iter().copied().map(|change| (change.id.name.clone(), value(change))).collect()
    });
    access.api.set_labels(&values).await?;
    let forget = |ledger: &mut Ledger| {
        for removal in changes.iter().filter(|change| change.resource.is_none()) {
            ledger.entries.remove(&removal.id);
        }
    };
    context.ledger.update(forget).await
}
