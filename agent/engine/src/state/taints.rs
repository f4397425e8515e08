//! The list of pending taints, which outlasts a reboot.

use artifacts::{files, store};
use cluster::Node;
use model::Result;
use model::config::{self, Config, Taint};
use model::taints::PendingTaints;

use super::cluster_api::NodeSnapshot;
use super::dir::StateDir;

const PATH: &str = "/var/lib/nodegraft/taints.json";
const FORMAT: u32 = 1;

impl StateDir {
    fn load_taints(&self) -> PendingTaints {
        store::load(&self.path(PATH), FORMAT).ok().flatten().unwrap_or_default()
    }

    fn save_taints(&self, pending: &PendingTaints) -> Result<()> {
        if *pending == self.load_taints() {
            Ok(())
        } else if pending.is_empty() {
            files::remove(&self.path(PATH))
        } else {
            store::save(&self.path(PATH), FORMAT, pending)
        }
    }

    pub fn pending_taints(&self, snapshot: &NodeSnapshot) -> PendingTaints {
        without_seen(self.load_taints(), snapshot)
    }

    /// A controller may take a taint off a moment after it was set, so every snapshot counts.
    pub fn record_seen_taints(&self, snapshot: &NodeSnapshot) -> Result<PendingTaints> {
        let pending = self.pending_taints(snapshot);
        self.save_taints(&pending)?;
        Ok(pending)
    }

    /// What is pending once `after` has replaced `before`, the last configuration that worked.
    pub(crate) fn taints_after_edit(
        &self,
        before: Option<&Config>,
        after: &Config,
        snapshot: &NodeSnapshot,
    ) -> PendingTaints {
        // A Node from before the first join was registered by another tool, with kubelet's own settings.
        let registered = match before {
            Some(before) => before.taints.clone(),
            None => config::kubelet_taints(&after.kubelet),
        };
        let mut pending = self.load_taints();
        if before.is_some() || snapshot.is_ok() {
            pending.follow_edit(&registered, &after.taints);
        }
        without_seen(pending, snapshot)
    }

    pub(crate) fn record_taint_edit(
        &self,
        before: Option<&Config>,
        after: &Config,
        snapshot: &NodeSnapshot,
    ) -> Result<()> {
        if let (Some(before), Ok(Some(node))) = (before, snapshot) {
            warn_of_leftovers(node, &before.taints, &after.taints);
        }
        self.save_taints(&self.taints_after_edit(before, after, snapshot))
    }
}

fn without_seen(mut pending: PendingTaints, snapshot: &NodeSnapshot) -> PendingTaints {
    if let Ok(node) = snapshot {
        pending.follow_node(node.as_ref().map(|node| &node.taints[..]));
    }
    pending
}

fn warn_of_leftovers(node: &Node, before: &[Taint], after: &[Taint]) {
    let left = Taint::not_among(before, after).filter(|old| node.taints.contains(old));
    let removals: Vec<_> = left.map(|taint| format!("{taint}-")).collect();
    if !removals.is_empty() {
        tracing::warn!(
            "a node cannot remove its own taints; an administrator can: kubectl taint node {} {}",
            node.name,
            removals.join(" ")
        );
    }
}
