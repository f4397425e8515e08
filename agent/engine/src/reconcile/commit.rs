//! What the ledger learns of the inputs, before a reconcile and after one that has succeeded.

use model::components::Inputs;
use model::ledger::{LastKnownGood, Ledger};
use model::runtime::fragments;

pub fn record_goal(ledger: &mut Ledger, inputs: &Inputs) {
    ledger.goal = ledger.goal.max(Some(inputs.goal));
    ledger.release.clone_from(&inputs.release);
    ledger.runtime.clone_from(&inputs.runtime);
    ledger.cluster = inputs.cluster.clone().or(ledger.cluster.take());
    ledger.profile = inputs.profile.clone().or(ledger.profile.take());
}

pub fn last_known_good(inputs: &Inputs, before: Option<&LastKnownGood>) -> Option<LastKnownGood> {
    let config = inputs.config.as_ref()?;
    let cluster = inputs.cluster.as_ref()?;
    let files = &inputs.facts.containerd_fragments;
    let is_routed = config.hubs.is_empty();
    Some(LastKnownGood {
        config: config.text.clone(),
        flags: config.flags.clone(),
        containerd_fragments: files.clone(),
        reads_drop_ins: inputs.reads_drop_ins
            || files.iter().any(|(path, _)| fragments::is_drop_in(path))
            || before.is_some_and(|last| last.reads_drop_ins),
        node_ip: if is_routed { inputs.node_ip(config, cluster).unwrap_or_default() } else { None },
    })
}
