//! The addresses that each selector stands for, kept up to date one pod at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use crate::pod::{Labels, Pod};
use crate::rules::{GroupChange, GroupId, GroupMember};
use crate::selector::PeerSelector;

/// A pod that has an address, with all that a selector looks at.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub namespace: &'a str,
    pub namespace_labels: Option<&'a Labels>,
    pub pod: &'a Pod,
    pub address: Ipv4Addr,
}

#[derive(Default)]
pub struct Groups {
    ids: BTreeMap<PeerSelector, GroupId>,
    groups: BTreeMap<GroupId, Group>,
    created: u64,
}

struct Group {
    selector: PeerSelector,
    /// How many rules name it.
    users: usize,
    /// With how many pods each stands for, since two can claim one address for a while.
    members: BTreeMap<GroupMember, usize>,
    /// What has come or gone since the changes were last taken.
    changed: BTreeSet<GroupMember>,
}

impl Group {
    fn members_for(&self, candidate: Candidate) -> Vec<GroupMember> {
        let Candidate { namespace, namespace_labels, pod, address } = candidate;
        if !self.selector.matches(namespace, namespace_labels, &pod.labels) {
            return Vec::new();
        }
        match &self.selector.port {
            None => vec![GroupMember(address, None)],
            Some(name) => {
                pod.ports.numbers(name).map(|number| GroupMember(address, Some(number))).collect()
            }
        }
    }

    fn add(&mut self, candidate: Candidate) {
        for member in self.members_for(candidate) {
            let count = self.members.entry(member).or_default();
            *count += 1;
            if *count == 1 {
                self.note_change(member);
            }
        }
    }

    fn remove(&mut self, candidate: Candidate) {
        for member in self.members_for(candidate) {
            let count = self.members.get_mut(&member).expect("it was added as it is now");
            *count -= 1;
            if *count == 0 {
                self.members.remove(&member);
                self.note_change(member);
            }
        }
    }

    /// A member that goes and comes back has not changed.
    fn note_change(&mut self, member: GroupMember) {
        if !self.changed.insert(member) {
            self.changed.remove(&member);
        }
    }
}

impl Groups {
    /// `candidates` are read only if the group is new.
    pub fn acquire<'a>(
        &mut self,
        selector: &PeerSelector,
        candidates: impl Iterator<Item = Candidate<'a>>,
    ) -> GroupId {
        let id = *self.ids.entry(selector.clone()).or_insert_with(|| {
            self.created += 1;
            self.created
        });
        let group = self.groups.entry(id).or_insert_with(|| {
            let mut group = Group {
                selector: selector.clone(),
                users: 0,
                members: BTreeMap::new(),
                changed: BTreeSet::new(),
            };
            candidates.for_each(|candidate| group.add(candidate));
            group.changed.clear();
            group
        });
        group.users += 1;
        id
    }

    pub fn release(&mut self, id: &GroupId) {
        let group = self.groups.get_mut(id).expect("it was acquired");
        group.users -= 1;
        if group.users == 0 {
            self.ids.remove(&group.selector);
            self.groups.remove(id);
        }
    }

    pub fn add(&mut self, candidate: Candidate) {
        self.groups.values_mut().for_each(|group| group.add(candidate));
    }

    /// The pod and its namespace must be as they were when it was added.
    pub fn remove(&mut self, candidate: Candidate) {
        self.groups.values_mut().for_each(|group| group.remove(candidate));
    }

    pub fn size(&self, id: &GroupId) -> usize {
        self.groups[id].members.len()
    }

    /// For a node that has none of it.
    pub fn whole(&self, id: &GroupId) -> GroupChange {
        GroupChange {
            added: self.groups[id].members.keys().copied().collect(),
            removed: Vec::new(),
        }
    }

    pub fn take_changes(&mut self) -> Vec<(GroupId, GroupChange)> {
        let changed = self.groups.iter_mut().filter(|(_, group)| !group.changed.is_empty());
        let take = |(id, group): (&GroupId, &mut Group)| {
            let changed = std::mem::take(&mut group.changed).into_iter();
            let (added, removed) = changed.partition(|member| group.members.contains_key(member));
            (*id, GroupChange { added, removed })
        };
        changed.map(take).collect()
    }
}
