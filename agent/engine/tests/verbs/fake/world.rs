//! All that outlasts a process, and the faults that a test arranges.

use std::collections::{BTreeMap, BTreeSet};

use cluster::node_groups::NodeGroup;
use cluster::{Node, Readiness};
use jiff::Timestamp;
use model::facts::Facts;
use model::health::Event;
use model::resource::{Id, Observed};
use model::workload::Workload;
use model::{Digest, Problem, Version, paths};

use crate::samples;

pub const OLD: Version = Version(1, 34, 2);
pub const NEW: Version = Version(1, 34, 3);
pub const NODE_NAME: &str = "mi-1";
/// A file that the machine's owner has written before the join.
pub const OWNERS_FILE: &str = "/etc/sysctl.d/99-nodeadm.conf";
pub const KUBECTL: &str = "/usr/local/bin/kubectl";
/// Where the configuration's settings for kubelet go.
pub const KUBELET_DROP_IN: &str = "/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf";
/// kubelet exits with a configuration that has this in it.
pub const FATAL_SETTING: &str = "noSuchGate";
/// kubelet runs with this, and the self-test warns.
pub const HARMFUL_SETTING: &str = "203.0.113.53";

#[derive(Clone)]
pub struct World {
    pub now: Timestamp,
    pub facts: Facts,
    pub resources: BTreeMap<Id, Observed>,
    /// Each effect on the machine or the cluster, in order.
    pub effects: Vec<String>,
    pub node: Option<Node>,
    pub pods: Vec<Workload>,
    pub events: Vec<Event>,
    pub ca: String,
    pub is_registered: bool,
    pub guard_is_armed: bool,
    pub previous_binary: Option<Digest>,
    pub previous_package: Option<Digest>,
    pub group: Option<NodeGroup>,
    pub agent_upgrade_is_started: bool,
    pub needs_reboot: bool,
    pub is_shutting_down: bool,
    pub faults: Faults,
    /// The units that run with files which have changed since.
    pub stale_units: BTreeSet<String>,
    pub(super) kubelet_binary: Option<Version>,
    pub(super) kubelet_config: String,
}

#[derive(Clone, Default)]
pub struct Faults {
    pub unwritable: BTreeSet<Id>,
    pub unreadable: BTreeSet<Id>,
    pub hanging: BTreeSet<Id>,
    pub swap_does_not_fit: bool,
    /// These versions of kubelet exit at once.
    pub broken_kubelets: BTreeSet<Version>,
    /// These builds of nodegraft start, and do not work.
    pub broken_binaries: BTreeSet<Digest>,
    pub api_is_down: bool,
    pub uncordon_fails: bool,
    /// The pods whose disruption budget allows no eviction.
    pub protected_pods: BTreeSet<String>,
    pub facts_are_unreadable: bool,
    pub aws_is_down: bool,
    pub hub_refuses: bool,
    pub download_seconds: u64,
    /// The self-test fails whatever the settings are.
    pub pods_do_not_work: bool,
    pub kube_proxy_is_starting: bool,
    /// Its pod counts as running.
    pub kube_proxy_has_no_rules: bool,
    pub package_manager_seconds: u64,
    pub reboot_is_inhibited: bool,
}

pub fn problem(what: &str) -> Problem {
    Problem::new(what, "the test has arranged it", "None.")
}

pub fn file(text: &str, mode: u32) -> Observed {
    Observed::File { digest: Digest::of(text), mode, owner: 0 }
}

/// A pod that a controller replaces.
pub fn pod(name: &str) -> Workload {
    Workload {
        namespace: "default".into(),
        name: name.into(),
        uid: name.into(),
        controller: Some(name.into()),
        grace_period: std::time::Duration::from_secs(30),
        ..Workload::default()
    }
}

impl Default for World {
    fn default() -> Self {
        Self {
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            facts: samples::debian(),
            resources: [(Id::file(OWNERS_FILE), file("vm.swappiness = 1", 0o644))].into(),
            effects: Vec::new(),
            node: None,
            pods: Vec::new(),
            events: Vec::new(),
            ca: "CA\n".into(),
            is_registered: false,
            guard_is_armed: false,
            previous_binary: None,
            previous_package: None,
            group: None,
            agent_upgrade_is_started: false,
            needs_reboot: false,
            is_shutting_down: false,
            faults: Faults::default(),
            stale_units: BTreeSet::new(),
            kubelet_binary: None,
            kubelet_config: String::new(),
        }
    }
}

impl World {
    pub fn has(&self, id: &Id) -> bool {
        self.resources.contains_key(id)
    }

    pub fn runs(&self, unit: &str) -> bool {
        self.has(&Id::unit(unit))
    }

    pub fn is_cordoned(&self) -> bool {
        self.node.as_ref().unwrap().cordoned
    }

    pub fn set_cordoned(&mut self, cordoned: bool) {
        self.node.as_mut().unwrap().cordoned = cordoned;
    }

    /// `None` while kubelet is down.
    pub fn running_kubelet(&self) -> Option<Version> {
        if self.runs(paths::KUBELET_UNIT) { self.node.as_ref()?.kubelet() } else { None }
    }

    pub fn installed_binary(&self) -> Option<Digest> {
        match self.resources.get(&Id::file(paths::AGENT))? {
            Observed::File { digest, .. } => Some(digest.clone()),
            _ => None,
        }
    }

    pub fn annotations(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.node.as_mut().unwrap().annotations
    }

    pub fn turn_swap_on(&mut self) {
        self.facts.swap.active = vec!["/swapfile".into()];
    }

    pub fn take_effects(&mut self) -> Vec<String> {
        std::mem::take(&mut self.effects)
    }

    /// As with systemd, the start of a kubelet that is about to exit succeeds.
    pub fn start(&mut self, unit: &str) {
        self.stale_units.remove(unit);
        self.resources.insert(Id::unit(unit), Observed::Present);
        if unit != paths::KUBELET_UNIT {
            return;
        }
        let version = self.kubelet_binary.unwrap();
        if self.faults.broken_kubelets.contains(&version)
            || self.kubelet_config.contains(FATAL_SETTING)
        {
            self.resources.remove(&Id::unit(unit));
            return;
        }
        self.node.get_or_insert_with(new_node).info.kubelet_version = format!("v{version}");
    }
}

fn new_node() -> Node {
    Node {
        name: NODE_NAME.into(),
        provider_id: String::new(),
        cordoned: false,
        address: None,
        annotations: BTreeMap::new(),
        condition: None,
        labels: BTreeMap::new(),
        taints: Vec::new(),
        readiness: Readiness::Ready,
        reporting: true,
        status_time: None,
        info: serde_json::from_str(r#"{"architecture": "amd64"}"#).unwrap(),
        capacity: BTreeMap::new(),
        allocatable: BTreeMap::new(),
    }
}
