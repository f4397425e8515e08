//! The cluster's namespaces, pods and policies, with the groups that follow from them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::groups::{Candidate, Groups};
use crate::name::{Name, in_namespace};
use crate::pod::{Labels, Pod};
use crate::policy::{Isolation, Policy};
use crate::rules::{GroupId, LocalPod, PodAddresses};
use crate::selector::Namespaces;

/// How many addresses the distinct selectors of one namespace's policies may stand for, when a policy is
/// written. One tenant must not fill the hub's memory, or make a node's rules too large to send.
const NAMESPACE_BUDGET: usize = 500_000;
/// Each selector is also matched against every pod that changes.
const GROUP_COST: usize = 200;

#[derive(Default)]
pub struct Cluster {
    pub namespaces: BTreeMap<String, Labels>,
    pub pods: BTreeMap<Name, PlacedPod>,
    pub policies: BTreeMap<Name, CompiledPolicy>,
    pub groups: Groups,
    pods_by_node: BTreeMap<String, BTreeSet<Name>>,
    /// From the nodes that report them. For those, the pods' status does not count.
    reported: BTreeMap<String, PodAddresses>,
    compiled: u64,
}

pub struct PlacedPod {
    pub pod: Pod,
    address: Option<Ipv4Addr>,
}

pub struct CompiledPolicy {
    source: Policy,
    pub isolation: Isolation<GroupId>,
    /// Another for each change of any policy.
    pub revision: u64,
}

fn candidate<'a>(
    namespaces: &'a BTreeMap<String, Labels>,
    name: &'a Name,
    placed: &'a PlacedPod,
) -> Option<Candidate<'a>> {
    let namespace = name.namespace();
    let namespace_labels = namespaces.get(namespace);
    Some(Candidate { namespace, namespace_labels, pod: &placed.pod, address: placed.address? })
}

impl Cluster {
    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        if self.namespaces.get(name) == labels.as_ref() {
            return;
        }
        let pods = || in_namespace(&self.pods, name);
        for before in pods().filter_map(|(name, pod)| candidate(&self.namespaces, name, pod)) {
            self.groups.remove(before);
        }
        match labels {
            Some(labels) => self.namespaces.insert(name.to_owned(), labels),
            None => self.namespaces.remove(name),
        };
        for after in pods().filter_map(|(name, pod)| candidate(&self.namespaces, name, pod)) {
            self.groups.add(after);
        }
    }

    /// Gives the nodes whose own pods have changed.
    pub fn set_pod(&mut self, name: &Name, pod: Option<Pod>) -> Vec<String> {
        let new = pod.map(|pod| PlacedPod { address: self.address_of(name, &pod), pod });
        if let (Some(old), Some(new)) = (self.pods.get(name), &new)
            && old.pod == new.pod
            && old.address == new.address
        {
            return Vec::new();
        }
        let mut nodes = Vec::new();
        if let Some(old) = self.pods.remove(name) {
            if let Some(before) = candidate(&self.namespaces, name, &old) {
                self.groups.remove(before);
            }
            let on_node = self.pods_by_node.entry(old.pod.node.clone()).or_default();
            on_node.remove(name);
            if on_node.is_empty() {
                self.pods_by_node.remove(&old.pod.node);
            }
            nodes.push(old.pod.node);
        }
        if let Some(new) = new {
            if let Some(after) = candidate(&self.namespaces, name, &new) {
                self.groups.add(after);
            }
            self.pods_by_node.entry(new.pod.node.clone()).or_default().insert(name.clone());
            nodes.push(new.pod.node.clone());
            self.pods.insert(name.clone(), new);
        }
        nodes
    }

    /// Says whether anything has changed.
    pub fn set_policy(&mut self, name: &Name, policy: Option<Policy>) -> bool {
        if self.policies.get(name).map(|old| &old.source) == policy.as_ref() {
            return false;
        }
        // The new one comes first, so that the groups which both use are kept.
        let old = match policy {
            Some(source) => {
                let compiled = self.compile(name, source);
                self.policies.insert(name.clone(), compiled)
            }
            None => self.policies.remove(name),
        };
        for id in old.iter().flat_map(|old| old.isolation.groups()) {
            self.groups.release(id);
        }
        true
    }

    fn compile(&mut self, name: &Name, source: Policy) -> CompiledPolicy {
        let others =
            in_namespace(&self.policies, name.namespace()).filter(|(other, _)| *other != name);
        let mut counted =
            BTreeSet::from_iter(others.flat_map(|(_, other)| other.isolation.groups()).copied());
        let mut cost: usize = counted.iter().map(|id| GROUP_COST + self.groups.size(id)).sum();
        let mut acquired = Vec::new();
        let isolation = source.isolation.map_groups(|selector| {
            let pods: Box<dyn Iterator<Item = _>> = match &selector.namespaces {
                Namespaces::Named(namespace) => Box::new(in_namespace(&self.pods, namespace)),
                Namespaces::All | Namespaces::Matching(_) => Box::new(self.pods.iter()),
            };
            let candidates = pods.filter_map(|(name, pod)| candidate(&self.namespaces, name, pod));
            let id = self.groups.acquire(selector, candidates);
            acquired.push(id);
            if counted.insert(id) {
                cost += GROUP_COST + self.groups.size(&id);
            }
            (cost <= NAMESPACE_BUDGET).then_some(id)
        });
        let isolation = isolation.unwrap_or_else(|| {
            acquired.iter().for_each(|id| self.groups.release(id));
            source.isolation.oversized()
        });
        self.compiled += 1;
        CompiledPolicy { source, isolation, revision: self.compiled }
    }

    /// With `None`, the status of the node's pods counts again.
    pub fn set_reported_addresses(&mut self, node: &str, addresses: Option<PodAddresses>) {
        match addresses {
            Some(addresses) => self.reported.insert(node.to_owned(), addresses),
            None => self.reported.remove(node),
        };
        for name in self.pods_by_node.get(node).cloned().unwrap_or_default() {
            let pod = self.pods[&name].pod.clone();
            self.set_pod(&name, Some(pod));
        }
    }

    fn address_of(&self, name: &Name, pod: &Pod) -> Option<Ipv4Addr> {
        let Some(reported) = self.reported.get(&pod.node) else { return pod.address };
        let own = reported.iter().find(|(_, id)| id.uid == pod.uid && id.name == *name);
        own.map(|(&address, _)| address)
    }

    pub fn has_policy_in(&self, namespace: &str) -> bool {
        in_namespace(&self.policies, namespace).next().is_some()
    }

    pub fn pods_on(&self, node: &str) -> BTreeMap<Name, LocalPod> {
        let local = |name: &Name| {
            let PlacedPod { pod, address } = &self.pods[name];
            let selecting = in_namespace(&self.policies, name.namespace())
                .filter(|(_, policy)| policy.source.subjects.matches(&pod.labels));
            let local = LocalPod {
                uid: pod.uid.clone(),
                address: *address,
                policies: selecting.map(|(name, _)| name.clone()).collect(),
                ports: pod.ports.clone(),
            };
            (name.clone(), local)
        };
        self.pods_by_node.get(node).into_iter().flatten().map(local).collect()
    }
}
