//! Asks the cluster whether the running pods can do without the labels that a pass would change.

use model::recipes::Desired;
use model::resource::{Id, Kind};
use model::{Problem, labels};

use crate::machine::Machine;

pub struct Conflict {
    pub labels: Vec<Id>,
    pub problem: Problem,
}

/// Pods are listed only if a label would change.
pub async fn conflict(machine: &Machine, desired: &Desired) -> Option<Conflict> {
    let membership = machine.membership.as_ref()?;
    let before = &membership.node()?.labels;
    let after = machine.book.read(|ledger| labels::after_pass(before, desired, ledger));
    if after == *before {
        return None;
    }
    let problem = match membership.api.workloads().await {
        Ok(pods) => labels::check_pods_fit(&pods, before, &after).err()?,
        Err(problem) => problem.during("cannot tell whether pods require the node's labels"),
    };
    let keys = labels::changed_keys(before, &after).into_iter();
    Some(Conflict { labels: keys.map(|key| Id::new(Kind::Label, key)).collect(), problem })
}
