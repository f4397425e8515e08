//! A compiler with two nodes behind it. Updates cross as JSON, and each node loads only what has changed.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use nodegraft_netpol::Name;
use nodegraft_netpol::compiler::{Compiler, SubscriberId};
use nodegraft_netpol::nftables::{BridgePorts, Endpoint, Ruleset};
use nodegraft_netpol::pod::Pod;
use nodegraft_netpol::policy::Policy;
use nodegraft_netpol::rules::{PodAddresses, PodId, Rules, Update};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::kernel::{Kernel, Packet};
use crate::reference::Connection;

/// The pods of `node-N` are in `10.0.N.0/24`. Other nodes have another CNI.
pub const NODES: [&str; 2] = ["node-0", "node-1"];

#[derive(Default)]
pub struct Simulation {
    pub compiler: Compiler,
    pub nodes: [SimulatedNode; 2],
    pub namespaces: BTreeMap<String, Value>,
    pub pods: BTreeMap<Name, Value>,
    pub policies: BTreeMap<Name, Value>,
}

#[derive(Default)]
pub struct SimulatedNode {
    pub running: PodAddresses,
    pub rules: Rules,
    pub refuses_rules: bool,
    subscriber: Option<SubscriberId>,
    awaits_snapshot: bool,
    loaded: Option<Ruleset>,
    kernel: Kernel,
}

pub fn parse<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

pub fn yaml(text: &str) -> Value {
    serde_yaml::from_str(text).unwrap()
}

pub fn name_of(object: &Value) -> Name {
    Name::of(&parse(&object["metadata"]))
}

pub fn id_of(pod: &Value) -> PodId {
    PodId { name: name_of(pod), uid: parse(&pod["metadata"]["uid"]) }
}

pub fn address_of(pod: &Value) -> Ipv4Addr {
    parse(&pod["status"]["podIPs"][0]["ip"])
}

/// Its node follows from its address, and its label `app` is its name.
pub fn pod(name: &str, address: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let node = format!("node-{}", address.split('.').nth(2).unwrap());
    json!({
        "metadata": {"namespace": namespace, "name": name, "uid": format!("{name}@{address}"), "labels": {"app": name}},
        "spec": {"nodeName": node},
        "status": {"phase": "Running", "podIPs": [{"ip": address}]},
    })
}

pub fn policy(name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

impl SimulatedNode {
    pub fn ruleset(&self) -> Ruleset {
        let interfaces = Vec::from_iter(
            self.running.keys().map(|address| format!("veth{}", address.octets()[3])),
        );
        let endpoints = self.running.iter().zip(&interfaces).map(|((&address, pod), interface)| {
            Endpoint { pod, address, interface, mac: "02:00:00:00:00:01" }
        });
        let build = if self.refuses_rules { Ruleset::closed } else { Ruleset::new };
        build(&self.rules, &BridgePorts { pods: endpoints.collect(), unknown: vec![99] })
    }

    fn load(&mut self) {
        let wanted = self.ruleset();
        let scripts =
            self.loaded.as_ref().map_or_else(|| wanted.whole(), |loaded| wanted.since(loaded));
        scripts.iter().for_each(|script| self.kernel.load(script));
        self.loaded = Some(wanted);
    }
}

impl Simulation {
    pub fn connected() -> Self {
        let mut cluster = Self::default();
        (0..NODES.len()).for_each(|node| cluster.connect(node));
        cluster
    }

    pub fn connect(&mut self, number: usize) {
        self.disconnect(number);
        let node = &mut self.nodes[number];
        node.subscriber = Some(self.compiler.subscribe(NODES[number], node.running.clone()));
        node.awaits_snapshot = true;
    }

    pub fn disconnect(&mut self, number: usize) {
        if let Some(id) = self.nodes[number].subscriber.take() {
            self.compiler.unsubscribe(id);
        }
    }

    pub fn set_namespace(&mut self, name: &str, labels: Value) {
        self.compiler.set_namespace(name, Some(parse(&labels)));
        self.namespaces.insert(name.into(), json!({"metadata": {"name": name, "labels": labels}}));
    }

    pub fn set_policy(&mut self, policy: Value) {
        self.compiler.set_policy(&name_of(&policy), Some(Policy::of(&parse(&policy))));
        self.policies.insert(name_of(&policy), policy);
    }

    pub fn delete_policy(&mut self, name: &Name) {
        self.compiler.set_policy(name, None);
        self.policies.remove(name);
    }

    /// In the API alone.
    pub fn schedule(&mut self, pod: &Value) {
        self.compiler.set_pod(&name_of(pod), Pod::of(parse(pod)));
        self.pods.insert(name_of(pod), pod.clone());
    }

    /// On its node alone.
    pub fn start(&mut self, pod: &Value) {
        let address = address_of(pod);
        self.change_running(address, |running| running.insert(address, id_of(pod)));
    }

    pub fn stop(&mut self, address: Ipv4Addr) {
        self.change_running(address, |running| running.remove(&address));
    }

    fn change_running<T>(
        &mut self,
        address: Ipv4Addr,
        change: impl FnOnce(&mut PodAddresses) -> T,
    ) {
        let Some(node) = self.nodes.get_mut(usize::from(address.octets()[2])) else { return };
        change(&mut node.running);
        if let Some(id) = node.subscriber {
            self.compiler.report_addresses(id, node.running.clone());
        }
    }

    /// In place of any pod of its name.
    pub fn run_pod(&mut self, pod: &Value) {
        self.delete_pod(&name_of(pod));
        self.schedule(pod);
        if pod["status"]["phase"] == "Running" && pod["spec"]["hostNetwork"] != true {
            self.start(pod);
        }
    }

    pub fn delete_pod(&mut self, name: &Name) {
        self.compiler.set_pod(name, None);
        if let Some(pod) = self.pods.remove(name) {
            self.stop(address_of(&pod));
        }
    }

    /// Gives what each node was sent.
    pub fn settle(&mut self) -> [Option<Update>; 2] {
        let mut updates = BTreeMap::from_iter(self.compiler.flush());
        self.nodes.each_mut().map(|node| {
            let update = node.subscriber.and_then(|id| updates.remove(&id));
            if let Some(update) = &update {
                if std::mem::take(&mut node.awaits_snapshot) {
                    node.rules = Rules::default();
                }
                node.rules.apply(parse(&json!(update)));
            }
            node.load();
            update
        })
    }

    pub fn forwards(&self, connection: Connection) -> bool {
        (0..).zip(&self.nodes).all(|(number, node)| {
            let is_local = |address: Ipv4Addr| address.octets()[..3] == [10, 0, number];
            let is_from_bridge = is_local(connection.source);
            let is_to_bridge = is_local(connection.destination);
            !(is_from_bridge || is_to_bridge)
                || node.kernel.forwards(Packet { connection, is_from_bridge, is_to_bridge })
        })
    }

    /// To TCP port 80, once the nodes have all that they can get.
    pub fn reaches(&mut self, source: &str, destination: &str) -> bool {
        self.settle();
        let source = source.parse().unwrap();
        let destination = destination.parse().unwrap();
        self.forwards(Connection { source, destination, protocol: "TCP", port: 80 })
    }
}
