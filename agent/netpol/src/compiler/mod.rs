//! Follows the cluster one object at a time, and tells each node only what has changed for it.

mod cluster;
mod groups;

use std::collections::{BTreeMap, BTreeSet};

use model::firewall::allow::SecurityGroup;

use self::cluster::Cluster;
use crate::name::{Name, in_namespace};
use crate::pod::{Labels, Pod};
use crate::policy::Policy;
use crate::rules::{GroupId, LocalPod, PodAddresses, Update};

/// One connection of a node. A node has two while one of them closes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubscriberId(u64);

/// Each `set_` method takes `None` for an object that is gone.
#[derive(Default)]
pub struct Compiler {
    cluster: Cluster,
    security_groups: Vec<SecurityGroup>,
    subscribers: BTreeMap<SubscriberId, Subscriber>,
    subscribed: u64,
    /// Since the last flush: the nodes whose pods or policies may have changed.
    changed_nodes: BTreeSet<String>,
    /// And the namespaces that have got their first policy, or lost their last.
    changed_namespaces: BTreeSet<String>,
}

/// What it has been sent.
#[derive(Default)]
struct Subscriber {
    node: String,
    has_snapshot: bool,
    reported: PodAddresses,
    pods: BTreeMap<Name, LocalPod>,
    policy_revisions: BTreeMap<Name, u64>,
    groups: BTreeSet<GroupId>,
}

impl Compiler {
    pub fn new(security_groups: Vec<SecurityGroup>) -> Self {
        Self { security_groups, ..Self::default() }
    }

    /// Only those who subscribe from now on are sent them.
    pub fn set_security_groups(&mut self, security_groups: Vec<SecurityGroup>) {
        self.security_groups = security_groups;
    }

    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        self.cluster.set_namespace(name, labels);
    }

    pub fn set_pod(&mut self, name: &Name, pod: Option<Pod>) {
        self.changed_nodes.extend(self.cluster.set_pod(name, pod));
    }

    pub fn set_policy(&mut self, name: &Name, policy: Option<Policy>) {
        let namespace = name.namespace();
        let had_policy = self.cluster.has_policy_in(namespace);
        if !self.cluster.set_policy(name, policy) {
            return;
        }
        if had_policy != self.cluster.has_policy_in(namespace) {
            self.changed_namespaces.insert(namespace.to_owned());
        }
        for (_, placed) in in_namespace(&self.cluster.pods, namespace) {
            self.changed_nodes.insert(placed.pod.node.clone());
        }
    }

    pub fn namespace_names(&self) -> BTreeSet<String> {
        self.cluster.namespaces.keys().cloned().collect()
    }

    pub fn pod_names(&self) -> BTreeSet<Name> {
        self.cluster.pods.keys().cloned().collect()
    }

    pub fn policy_names(&self) -> BTreeSet<Name> {
        self.cluster.policies.keys().cloned().collect()
    }

    /// Its first update holds all of the node's rules. The caller has checked that the addresses are
    /// the node's to give.
    pub fn subscribe(&mut self, node: &str, addresses: PodAddresses) -> SubscriberId {
        self.subscribed += 1;
        let id = SubscriberId(self.subscribed);
        self.subscribers.insert(id, Subscriber { node: node.to_owned(), ..Subscriber::default() });
        self.report_addresses(id, addresses);
        id
    }

    pub fn report_addresses(&mut self, id: SubscriberId, addresses: PodAddresses) {
        let Some(subscriber) = self.subscribers.get_mut(&id) else { return };
        subscriber.reported = addresses;
        let node = subscriber.node.clone();
        self.use_newest_report(node);
    }

    pub fn unsubscribe(&mut self, id: SubscriberId) {
        if let Some(subscriber) = self.subscribers.remove(&id) {
            self.use_newest_report(subscriber.node);
        }
    }

    fn use_newest_report(&mut self, node: String) {
        let newest = self.subscribers.values().rfind(|subscriber| subscriber.node == node);
        self.cluster.set_reported_addresses(&node, newest.map(|newest| newest.reported.clone()));
        self.changed_nodes.insert(node);
    }

    /// The updates since the last call, for those subscribers that have any.
    pub fn flush(&mut self) -> Vec<(SubscriberId, Update)> {
        let changed_nodes = std::mem::take(&mut self.changed_nodes);
        let changed_namespaces = std::mem::take(&mut self.changed_namespaces);
        let changed_groups = self.cluster.groups.take_changes();
        let cluster = &self.cluster;

        let mut updates = Vec::new();
        for (&id, subscriber) in &mut self.subscribers {
            let is_new = !std::mem::replace(&mut subscriber.has_snapshot, true);
            let mut update = Update::default();
            for (group, change) in &changed_groups {
                if subscriber.groups.contains(group) {
                    update.groups.insert(*group, Some(change.clone()));
                }
            }
            if changed_nodes.contains(&subscriber.node) {
                subscriber.catch_up(cluster, &mut update);
            }
            update.namespaces = if is_new {
                cluster.policies.keys().map(|name| (name.namespace().to_owned(), true)).collect()
            } else {
                let state = |name: &String| (name.clone(), cluster.has_policy_in(name));
                changed_namespaces.iter().map(state).collect()
            };
            if is_new {
                update.security_groups.clone_from(&self.security_groups);
            }
            if is_new || !update.is_empty() {
                updates.push((id, update));
            }
        }
        updates
    }
}

impl Subscriber {
    /// Adds the changes to the node's pods, to their policies, and to which groups those need.
    fn catch_up(&mut self, cluster: &Cluster, update: &mut Update) {
        let pods = cluster.pods_on(&self.node);
        let policies = pods.values().flat_map(|pod| &pod.policies);
        let revisions: BTreeMap<_, _> =
            policies.map(|name| (name.clone(), cluster.policies[name].revision)).collect();
        let isolation = |name: &Name| &cluster.policies[name].isolation;
        let groups: BTreeSet<_> =
            revisions.keys().flat_map(|name| isolation(name).groups()).copied().collect();

        update.pods = differences(&self.pods, &pods, |name| pods[name].clone());
        update.policies =
            differences(&self.policy_revisions, &revisions, |name| isolation(name).clone());
        for gone in self.groups.difference(&groups) {
            update.groups.insert(*gone, None);
        }
        for new in groups.difference(&self.groups) {
            update.groups.insert(*new, Some(cluster.groups.whole(new)));
        }

        self.pods = pods;
        self.policy_revisions = revisions;
        self.groups = groups;
    }
}

fn differences<T: PartialEq, U>(
    old: &BTreeMap<Name, T>,
    new: &BTreeMap<Name, T>,
    entry: impl Fn(&Name) -> U,
) -> BTreeMap<Name, Option<U>> {
    let gone = old.keys().filter(|name| !new.contains_key(*name)).map(|name| (name.clone(), None));
    let changed = new.iter().filter(|(name, value)| old.get(*name) != Some(*value));
    gone.chain(changed.map(|(name, _)| (name.clone(), Some(entry(name))))).collect()
}
