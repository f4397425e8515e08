//! The records as this replica acts on them. While the cluster's are lost or out of reach, these
//! stay as they were, so the nodes notice nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use cluster::overlay_peers::{PeerRecords, PeerSpec};
use mesh::map::Role;
use overlay::lock;

use super::probe_history::ProbeHistory;

/// What `control` needs of the part that holds the nodes' connections.
pub trait PeerConnections: Send + Sync {
    /// Takes a record as it now stands, or `None` for one that is gone.
    fn apply_record(&self, name: &str, record: Option<&PeerSpec>);

    fn is_connected(&self, name: &str) -> bool;

    /// Has a node look for others, if it is connected.
    fn survey(&self, witness: &str, subjects: &[&str]);

    /// What a node has answered to that, on the connection that it has now.
    fn probe_history(&self, witness: &str, subject: &str) -> Option<ProbeHistory>;
}

pub struct PeerCache {
    specs: Mutex<BTreeMap<String, PeerSpec>>,
    connections: Arc<dyn PeerConnections>,
}

impl PeerCache {
    pub fn new(connections: Arc<dyn PeerConnections>) -> Self {
        Self { specs: Mutex::default(), connections }
    }

    pub fn insert(&self, name: &str, spec: &PeerSpec) {
        lock(&self.specs).insert(name.to_owned(), spec.clone());
        self.connections.apply_record(name, Some(spec));
    }

    pub fn remove(&self, name: &str) {
        lock(&self.specs).remove(name);
        self.connections.apply_record(name, None);
    }

    /// For a new list, which also shows what was deleted while nothing watched.
    pub fn replace_all(&self, live: &PeerRecords) {
        let cached: Vec<String> = lock(&self.specs).keys().cloned().collect();
        for name in cached.iter().filter(|name| !live.contains_key(*name)) {
            self.remove(name);
        }
        for (name, record) in live {
            self.insert(name, &record.spec);
        }
    }

    pub fn get(&self, name: &str) -> Option<PeerSpec> {
        lock(&self.specs).get(name).cloned()
    }

    pub fn is_connected(&self, name: &str) -> bool {
        self.connections.is_connected(name)
    }

    pub fn survey(&self, witness: &str, subjects: &[&str]) {
        self.connections.survey(witness, subjects);
    }

    pub fn probe_history(&self, witness: &str, subject: &str) -> Option<ProbeHistory> {
        self.connections.probe_history(witness, subject)
    }

    pub fn hub_names(&self) -> Vec<String> {
        self.matching(|spec| spec.role == Role::Hub).into_keys().collect()
    }

    /// The network interfaces that any hub has recorded.
    pub fn hub_interfaces(&self) -> BTreeSet<String> {
        let hubs = self.matching(|spec| spec.role == Role::Hub);
        hubs.into_values().flat_map(|hub| hub.interfaces).collect()
    }

    pub fn enrolled(&self) -> BTreeMap<String, PeerSpec> {
        self.matching(PeerSpec::is_enrolled)
    }

    pub fn revoked(&self) -> BTreeMap<String, PeerSpec> {
        self.matching(|spec| spec.revoked)
    }

    fn matching(&self, is_wanted: impl Fn(&PeerSpec) -> bool) -> BTreeMap<String, PeerSpec> {
        let specs = lock(&self.specs);
        let wanted = specs.iter().filter(|(_, spec)| is_wanted(spec));
        wanted.map(|(name, spec)| (name.clone(), spec.clone())).collect()
    }
}
