//! What the ledger learns of the inputs, before a reconcile and after one that has succeeded.

use super::inputs::Inputs;
use crate::ledger::{LastKnownGood, Ledger};
use crate::runtime::fragments;

impl Inputs {
    pub fn record_goal(&self, ledger: &mut Ledger) {
        ledger.goal = ledger.goal.max(Some(self.goal));
        ledger.release.clone_from(&self.release);
        ledger.runtime.clone_from(&self.runtime);
        ledger.cluster = self.cluster.clone().or(ledger.cluster.take());
        ledger.profile = self.profile.clone().or(ledger.profile.take());
    }

    pub fn as_last_known_good(&self, before: Option<&LastKnownGood>) -> Option<LastKnownGood> {
        let config = self.config.as_ref()?;
        let cluster = self.cluster.as_ref()?;
        let files = &self.facts.containerd_fragments;
        let is_routed = config.hubs.is_empty();
        Some(LastKnownGood {
            config: config.text.clone(),
            flags: config.flags.clone(),
            group: config.group.clone(),
            containerd_fragments: files.clone(),
            reads_drop_ins: self.reads_drop_ins
                || files.iter().any(|(path, _)| fragments::is_drop_in(path))
                || before.is_some_and(|last| last.reads_drop_ins),
            node_ip: if is_routed {
                self.node_ip(config, cluster).unwrap_or_default()
            } else {
                None
            },
            earlier_bridges: self.facts.network.earlier_bridges.clone(),
            inherited: Some(self.inherited_in_force()),
        })
    }
}
