//! What one node is told, and what follows from it for each of its pods. The node saves these types
//! and the hub sends them, so they may only gain fields.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use model::firewall::allow::SecurityGroup;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::pod::NamedPorts;
use crate::policy::{Allow, Direction, Isolation};

/// It has a meaning only within one connection to a hub.
pub type GroupId = u64;

/// A pod's address. In a group for a named port, it comes with the pod's number for that port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupMember(pub Ipv4Addr, pub Option<u16>);

/// A name can be reused at once, and a UID never is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodId {
    pub name: Name,
    pub uid: String,
}

impl PodId {
    /// Only root can ask the CNI for it. No policy applies to it on its own node.
    pub fn is_self_test(&self) -> bool {
        self.name.namespace() == model::self_test::POD_NAMESPACE
    }
}

/// From a node: the pod at each of its addresses. The hub learns of them sooner this way than from
/// the pods' status.
pub type PodAddresses = BTreeMap<Ipv4Addr, PodId>;

/// A pod that is scheduled to this node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalPod {
    pub uid: String,
    /// The one under which the hub has put it into every node's groups.
    pub address: Option<Ipv4Addr>,
    /// Those that select it.
    pub policies: Vec<Name>,
    pub ports: NamedPorts,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// Those that have a policy.
    pub namespaces: BTreeSet<String>,
    pub pods: BTreeMap<Name, LocalPod>,
    /// Those that select a pod of this node.
    pub policies: BTreeMap<Name, Isolation<GroupId>>,
    pub groups: BTreeMap<GroupId, BTreeSet<GroupMember>>,
    /// All of the hub's. The node selects its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub security_groups: Vec<SecurityGroup>,
    /// The node's own setting: a pod that no policy selects is closed.
    #[serde(skip)]
    pub default_deny: bool,
    /// No hub has sent any, and the pods are open meanwhile, as they are under release 0.1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fail_open: bool,
    /// None have come yet or the saved ones could not be read, so any namespace may have a policy.
    #[serde(skip)]
    pub are_unknown: bool,
}

/// One step from whole rules to whole rules. The first of a connection starts from none. In each map,
/// `None` removes the entry.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Update {
    /// Whether each has a policy now.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub namespaces: BTreeMap<String, bool>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub pods: BTreeMap<Name, Option<LocalPod>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub policies: BTreeMap<Name, Option<Isolation<GroupId>>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub groups: BTreeMap<GroupId, Option<GroupChange>>,
    /// Only the first has them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub security_groups: Vec<SecurityGroup>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupChange {
    pub added: Vec<GroupMember>,
    pub removed: Vec<GroupMember>,
}

impl Update {
    pub fn is_empty(&self) -> bool {
        self.changes_only_groups() && self.groups.is_empty()
    }

    /// As most do, since pods come and go on other nodes.
    pub fn changes_only_groups(&self) -> bool {
        self.namespaces.is_empty() && self.pods.is_empty() && self.policies.is_empty()
    }
}

/// How a pod's new connections are judged in one direction.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Access<'a> {
    Open,
    /// It gets what one of these allows. With none, it is closed until the hub has spoken, or by default.
    Isolated(Vec<&'a Name>),
}

impl Rules {
    pub fn apply(&mut self, update: Update) {
        for (namespace, has_policy) in update.namespaces {
            if has_policy {
                self.namespaces.insert(namespace);
            } else {
                self.namespaces.remove(&namespace);
            }
        }
        self.security_groups.extend(update.security_groups);
        replace_entries(&mut self.pods, update.pods);
        replace_entries(&mut self.policies, update.policies);
        for (id, change) in update.groups {
            let Some(GroupChange { added, removed }) = change else {
                self.groups.remove(&id);
                continue;
            };
            let members = self.groups.entry(id).or_default();
            members.extend(added);
            for member in &removed {
                members.remove(member);
            }
        }
    }

    pub fn restrict_anything(&self) -> bool {
        self.are_unknown || self.default_deny || !self.namespaces.is_empty()
    }

    pub fn allowed_by(&self, policy: &Name, direction: Direction) -> &[Allow<GroupId>] {
        let allowed = self.policies.get(policy).and_then(|policy| policy.allowed.get(&direction));
        allowed.map_or(&[], Vec::as_slice)
    }

    pub fn pod(&self, id: &PodId) -> Option<&LocalPod> {
        self.pods.get(&id.name).filter(|pod| pod.uid == id.uid)
    }

    pub fn access(&self, id: &PodId, address: Ipv4Addr, direction: Direction) -> Access<'_> {
        if id.is_self_test() {
            return Access::Open;
        }
        let closed = Access::Isolated(Vec::new());
        // Until the hub knows that the address has changed hands, it has its last holder's access.
        let is_anothers = |pod: &LocalPod| pod.address == Some(address) && pod.uid != id.uid;
        if self.restrict_anything() && self.pods.values().any(is_anothers) {
            return closed;
        }
        if self.default_deny && self.pod(id).is_none_or(|pod| pod.policies.is_empty()) {
            return closed;
        }
        let Some(pod) = self.pod(id) else {
            let may_be_selected = self.are_unknown || self.namespaces.contains(id.name.namespace());
            return if may_be_selected { closed } else { Access::Open };
        };
        let isolates = |name: &&Name| {
            self.policies.get(*name).is_none_or(|policy| policy.allowed.contains_key(&direction))
        };
        let policies: Vec<_> = pod.policies.iter().filter(isolates).collect();
        if policies.is_empty() { Access::Open } else { Access::Isolated(policies) }
    }
}

fn replace_entries<T>(entries: &mut BTreeMap<Name, T>, changes: BTreeMap<Name, Option<T>>) {
    for (name, value) in changes {
        match value {
            Some(value) => entries.insert(name, value),
            None => entries.remove(&name),
        };
    }
}
