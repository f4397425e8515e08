//! The leader's copy of the groups and the Nodes. Its own writes are in it at once.

use std::collections::BTreeMap;

use cluster::node_groups::{NodeGroup, explain};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use kube::runtime::watcher::{self, Event};
use model::Problem;

use crate::node::Node;
use crate::plan::Cluster;

#[derive(Default)]
pub struct Cache {
    pub cluster: Cluster,
    has_groups: bool,
    has_nodes: bool,
}

impl Cache {
    /// Whether both lists have been read to their ends.
    pub fn is_complete(&self) -> bool {
        self.has_groups && self.has_nodes
    }

    /// The answer to a write must not bring back what has been deleted since.
    pub fn note_written_group(&mut self, group: NodeGroup) {
        if self.cluster.groups.contains_key(group.name()) {
            self.note_group(Event::Apply(group));
        }
    }

    pub fn note_written_node(&mut self, node: core::Node) {
        if self.cluster.nodes.contains_key(&node.name_any()) {
            self.note_node(Event::Apply(node));
        }
    }

    /// Gives whether a plan may come out differently now.
    pub fn note_group(&mut self, event: Event<NodeGroup>) -> bool {
        let groups = &mut self.cluster.groups;
        follow(event, groups, &mut self.has_groups, |groups, mut group| {
            let known =
                groups.get(group.name()).and_then(|it| it.metadata.resource_version.as_ref());
            if is_stale(group.metadata.resource_version.as_ref(), known) {
                return false;
            }
            group.metadata.managed_fields = None;
            groups.insert(group.name().into(), group);
            true
        })
    }

    /// Gives whether a plan may come out differently now, which a heartbeat does not bring about.
    pub fn note_node(&mut self, event: Event<core::Node>) -> bool {
        follow(event, &mut self.cluster.nodes, &mut self.has_nodes, |nodes, node| {
            let node = Node::from(node);
            let Some(known) = nodes.get_mut(&node.name) else {
                nodes.insert(node.name.clone(), node);
                return true;
            };
            if is_stale(Some(&node.resource_version), Some(&known.resource_version)) {
                return false;
            }
            known.resource_version.clone_from(&node.resource_version);
            std::mem::replace(known, node) != *known
        })
    }
}

fn follow<K: ResourceExt, V>(
    event: Event<K>,
    objects: &mut BTreeMap<String, V>,
    is_listed: &mut bool,
    store: impl FnOnce(&mut BTreeMap<String, V>, K) -> bool,
) -> bool {
    match event {
        Event::InitApply(object) | Event::Apply(object) => store(objects, object),
        Event::Delete(object) => objects.remove(&object.name_any()).is_some(),
        Event::Init => {
            objects.clear();
            *is_listed = false;
            false
        }
        Event::InitDone => {
            *is_listed = true;
            true
        }
    }
}

/// A watch can deliver what came before a write of ours after that write's own answer.
fn is_stale(version: Option<&String>, known: Option<&String>) -> bool {
    let number = |version: Option<&String>| version?.parse::<u128>().ok();
    number(version).zip(number(known)).is_some_and(|(version, known)| version <= known)
}

pub fn explain_watch(error: watcher::Error) -> Problem {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => explain(error),
        other => {
            let what = "a watch of the NodeGroup controller has ended";
            Problem::new(what, other.to_string(), "It starts again by itself.").transient()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(version: &str, cordoned: bool) -> Event<core::Node> {
        let metadata = json!({"name": "a", "resourceVersion": version});
        let node = json!({"metadata": metadata, "spec": {"unschedulable": cordoned}});
        Event::Apply(serde_json::from_value(node).unwrap())
    }

    #[test]
    fn a_late_event_does_not_undo_a_write_and_a_heartbeat_wakes_nothing() {
        let mut cache = Cache::default();
        assert!(cache.note_node(node("10", true)));
        assert!(!cache.note_node(node("9", false)));
        assert!(cache.cluster.nodes["a"].cordoned);
        assert!(!cache.note_node(node("11", true)));
        assert_eq!(cache.cluster.nodes["a"].resource_version, "11");
        assert!(cache.note_node(node("12", false)));
    }
}
