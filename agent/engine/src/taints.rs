//! Keeps the list of pending taints, which outlasts a reboot.

use std::path::Path;

use cluster::Node;
use host::{files, store};
use model::Result;
use model::config::{self, Config, Taint};
use model::taints::PendingTaints;

use crate::admission::NodeSnapshot;

const PATH: &str = "/var/lib/nodegraft/taints.json";
const FORMAT: u32 = 1;

fn load() -> PendingTaints {
    store::load(Path::new(PATH), FORMAT).ok().flatten().unwrap_or_default()
}

fn save(pending: &PendingTaints) -> Result<()> {
    if *pending == load() {
        Ok(())
    } else if pending.is_empty() {
        files::remove(Path::new(PATH))
    } else {
        store::save(Path::new(PATH), FORMAT, pending)
    }
}

fn seen(mut pending: PendingTaints, sight: &NodeSnapshot) -> PendingTaints {
    if let Ok(node) = sight {
        pending.follow_node(node.as_ref().map(|node| &node.taints[..]));
    }
    pending
}

pub fn pending(sight: &NodeSnapshot) -> PendingTaints {
    seen(load(), sight)
}

/// A controller may take a taint off a moment after it was set, so every sight of the Node counts.
pub fn note(sight: &NodeSnapshot) -> Result<PendingTaints> {
    let pending = pending(sight);
    save(&pending).map(|()| pending)
}

/// What is pending once `after` has replaced `before`, the last configuration that worked.
pub(crate) fn after_edit(
    before: Option<&Config>,
    after: &Config,
    sight: &NodeSnapshot,
) -> PendingTaints {
    // A Node from before the first join was registered by another tool, with kubelet's own settings.
    let registered = match before {
        Some(before) => before.taints.clone(),
        None => config::kubelet_taints(&after.kubelet),
    };
    let mut pending = load();
    if before.is_some() || sight.is_ok() {
        pending.follow_edit(&registered, &after.taints);
    }
    seen(pending, sight)
}

pub(crate) fn record_edit(
    before: Option<&Config>,
    after: &Config,
    sight: &NodeSnapshot,
) -> Result<()> {
    if let (Some(before), Ok(Some(node))) = (before, sight) {
        warn_of_leftovers(node, &before.taints, &after.taints);
    }
    save(&after_edit(before, after, sight))
}

fn warn_of_leftovers(node: &Node, before: &[Taint], after: &[Taint]) {
    let is_left =
        |old: &&Taint| node.taints.contains(old) && !after.iter().any(|new| new.same_slot(old));
    let removals: Vec<_> = before.iter().filter(is_left).map(|taint| format!("{taint}-")).collect();
    if !removals.is_empty() {
        tracing::warn!(
            "a node cannot remove its own taints; an administrator can: kubectl taint node {} {}",
            node.name,
            removals.join(" ")
        );
    }
}
