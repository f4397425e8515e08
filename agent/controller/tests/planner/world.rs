//! Groups and Nodes that a test edits, and to which the planner's writes are applied.

use std::collections::BTreeMap;

use cluster::node_groups::{NodeGroup, NodeGroupStatus, READY};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1 as core;
use model::config::{Management, ZONE};
use model::group::{NODE_STATE, NodeState};
use model::rollout::{PROGRESS, REQUEST};
use model::{Digest, Minor, Version};
use nodegraft_controller::node::Node;
use nodegraft_controller::plan::{self, Cluster, NoticeChange};
use serde_json::{Value, json};

/// The group that most tests have.
pub const GROUP: &str = "shops";

pub struct World {
    pub cluster: Cluster,
    pub now: Timestamp,
    /// What `cluster.nodes` is made from.
    objects: BTreeMap<String, core::Node>,
    last_version: u64,
    ids: fastrand::Rng,
}

/// A node's state with the settings of `config`, if any.
pub fn state_with(settings: Option<Digest>) -> NodeState {
    NodeState {
        management: Management::default(),
        settings,
        agent_version: Version(0, 2, 0),
        agent_sha256: Digest::of("agent"),
        packaged: false,
        reboot_needed: Vec::new(),
        is_kept_cordoned: false,
    }
}

pub fn max_pods(count: u32) -> Value {
    json!({"config": {"kubelet": {"config": {"maxPods": count}}}})
}

pub fn budget(nodes: &str) -> Value {
    json!({"disruption": {"budgets": [{"nodes": nodes}]}})
}

impl World {
    /// It is Monday noon.
    pub fn empty() -> Self {
        Self {
            cluster: Cluster { version: Some(Minor(1, 34)), ..Cluster::default() },
            now: "2027-03-01T12:00:00Z".parse().unwrap(),
            objects: BTreeMap::new(),
            last_version: 0,
            ids: fastrand::Rng::with_seed(1),
        }
    }

    /// [`GROUP`] with this budget, and nodes named from `n0` on that all need its settings.
    pub fn new(nodes: usize, nodes_at_once: &str) -> Self {
        let mut world = Self::empty();
        (0..nodes).for_each(|index| world.add_node(&format!("n{index}"), GROUP));
        world.add_group(GROUP);
        world.edit(budget(nodes_at_once));
        world
    }

    /// The same, after a further node named `first` has proven the goal.
    pub fn proven(nodes: usize, nodes_at_once: &str) -> Self {
        let mut world = Self::new(nodes, nodes_at_once);
        world.add_node("first", GROUP);
        assert_eq!(world.asked(), ["first"]);
        world.succeed("first");
        world
    }

    pub fn add_group(&mut self, name: &str) {
        let group = json!({"metadata": {"name": name, "generation": 1}, "spec": max_pods(50)});
        self.cluster.groups.insert(name.into(), serde_json::from_value(group).unwrap());
        self.edit_group(name, json!({"nodeSelector": {"matchLabels": {"fleet": name}}}));
    }

    /// Replaces these keys of the spec.
    pub fn edit_group(&mut self, name: &str, keys: Value) {
        let group = self.cluster.groups.get_mut(name).unwrap();
        let mut spec = json!(group.spec);
        spec.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        group.spec = serde_json::from_value(spec).unwrap();
        *group.metadata.generation.as_mut().unwrap() += 1;
    }

    pub fn edit(&mut self, keys: Value) {
        self.edit_group(GROUP, keys);
    }

    pub fn add_node(&mut self, name: &str, fleet: &str) {
        let node = json!({
            "metadata": {"name": name, "labels": {"fleet": fleet}},
            "status": {"nodeInfo": {"kubeletVersion": "v1.33.4", "architecture": "amd64"}},
        });
        self.objects.insert(name.into(), serde_json::from_value(node).unwrap());
        self.set_ready(name, "True");
        self.publish(name, &state_with(None));
    }

    pub fn delete_node(&mut self, name: &str) {
        self.objects.remove(name);
        self.cluster.nodes.remove(name);
    }

    pub fn change(&mut self, name: &str, change: impl FnOnce(&mut core::Node)) {
        let object = self.objects.get_mut(name).unwrap();
        change(object);
        self.last_version += 1;
        object.metadata.resource_version = Some(self.last_version.to_string());
        self.cluster.nodes.insert(name.into(), object.clone().into());
    }

    pub fn set_ready(&mut self, name: &str, status: &str) {
        let both = json!([{"type": "Ready", "status": status}, {"type": model::health::CONDITION, "status": "True"}]);
        self.change(name, |node| {
            node.status.get_or_insert_default().conditions = serde_json::from_value(both).unwrap();
        });
    }

    pub fn label(&mut self, name: &str, key: &str, value: &str) {
        self.change(name, |node| {
            node.metadata.labels.get_or_insert_default().insert(key.into(), value.into());
        });
    }

    pub fn set_zone(&mut self, names: &[&str], zone: &str) {
        names.iter().for_each(|name| self.label(name, ZONE, zone));
    }

    pub fn annotate(&mut self, name: &str, key: &str, value: Option<&str>) {
        self.change(name, |node| {
            let annotations = node.metadata.annotations.get_or_insert_default();
            match value {
                Some(value) => annotations.insert(key.into(), value.into()),
                None => annotations.remove(key),
            };
        });
    }

    pub fn publish(&mut self, name: &str, state: &NodeState) {
        self.annotate(name, NODE_STATE, Some(&state.annotation()));
    }

    pub fn node(&self, name: &str) -> &Node {
        &self.cluster.nodes[name]
    }

    /// Answers its notice, or goes on with its last answer.
    pub fn answer(&mut self, name: &str, phase: &str, message: &str) {
        let node = self.node(name);
        let id = node.notice().map(|notice| notice.id.clone());
        let id = id.or_else(|| node.progress.as_ref()?.id.clone()).unwrap();
        let progress = json!({"id": id, "phase": phase, "message": message});
        self.annotate(name, PROGRESS, Some(&progress.to_string()));
        if !self.node(name).is_at_work() {
            self.annotate(name, REQUEST, None);
        }
    }

    /// It takes on the settings of the group in its notice.
    pub fn succeed(&mut self, name: &str) {
        let group = &self.cluster.groups[&self.node(name).notice().unwrap().group];
        let settings = group.goal().unwrap().settings.map(|settings| settings.digest());
        self.publish(name, &state_with(settings));
        self.answer(name, "upgraded", "");
    }

    pub fn wait(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    /// Plans for one group and stores its status, as JSON would keep it. Gives the notices to write.
    pub fn write_status(&mut self, name: &str) -> Vec<NoticeChange> {
        let plan = plan::plan(&self.cluster.groups[name], &self.cluster, self.now, &mut self.ids);
        let stored = serde_json::from_value(json!(plan.status)).unwrap();
        assert_eq!(plan.status, stored);
        self.cluster.groups.get_mut(name).unwrap().status = stored;
        plan.notices
    }

    /// One for a Node that has changed since the plan is refused.
    pub fn write_notices(&mut self, changes: Vec<NoticeChange>) {
        for NoticeChange { node, resource_version, annotation } in changes {
            if self.node(&node).resource_version == resource_version {
                let request = &self.node(&node).request;
                let is_admitted = match annotation {
                    Some(_) => request.is_none(),
                    None => self.node(&node).notice().is_some(),
                };
                assert!(
                    is_admitted,
                    "the admission policy refuses {annotation:?} over {request:?}"
                );
                self.annotate(&node, REQUEST, annotation.as_deref());
            }
        }
    }

    /// Makes passes until one changes nothing.
    pub fn settle(&mut self) {
        for _ in 0..5 {
            let before = (self.cluster.groups.clone(), self.last_version);
            for name in before.0.keys() {
                let notices = self.write_status(name);
                self.write_notices(notices);
            }
            self.write_notices(plan::stray_notices(&self.cluster));
            if before == (self.cluster.groups.clone(), self.last_version) {
                return;
            }
        }
        panic!("the controller does not come to rest");
    }

    /// The nodes that have a notice once the controller is at rest.
    pub fn asked(&mut self) -> Vec<String> {
        self.settle();
        let asked = self.cluster.nodes.values().filter(|node| node.notice().is_some());
        asked.map(|node| node.name.clone()).collect()
    }

    pub fn group(&self) -> &NodeGroup {
        &self.cluster.groups[GROUP]
    }

    pub fn status(&mut self) -> NodeGroupStatus {
        self.settle();
        self.group().status.clone()
    }

    /// The reason and the message of Ready.
    pub fn ready(&mut self) -> String {
        let status = self.status();
        let ready = status.condition(READY).unwrap();
        format!("{}: {}", ready.reason, ready.message)
    }

    /// Each as `node reason`.
    pub fn held(&mut self) -> Vec<String> {
        let held = self.status().held_nodes.into_iter();
        held.map(|held| format!("{} {}", held.node, held.reason)).collect()
    }
}
