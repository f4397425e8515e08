//! A shop with the nodes `own` and `peer`, another site with `far`, and a VPC.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use netpol::Name;
use netpol::pod::Protocol;
use nodegraft_service_proxy::api;
use nodegraft_service_proxy::catalog::Catalog;
use nodegraft_service_proxy::plan::Host;
use nodegraft_service_proxy::reach::{Contact, Reach, Report};
use serde_json::{Value, json};

pub const OWN: &str = "10.160.0.2";
pub const OWN_TOO: &str = "10.160.0.3";
pub const PEER: &str = "10.160.1.2";
pub const FAR: &str = "10.160.2.2";
pub const CLOUD: &str = "10.0.8.2";

pub fn ip(text: &str) -> Ipv4Addr {
    text.parse().unwrap()
}

pub fn net(text: &str) -> Ipv4Net {
    text.parse().unwrap()
}

pub fn host() -> Host {
    Host {
        address: ip("10.127.0.2"),
        cluster_dns: vec![ip("172.20.0.10")],
        node_port_networks: vec![net("0.0.0.0/0")],
    }
}

/// Each pod that runs, and whether it listens on port 8080.
pub fn reported(pods: &[(&str, bool)]) -> Contact {
    let ports = |listens: bool| listens.then_some((Protocol::Tcp, 8080)).into_iter().collect();
    let listeners = pods.iter().map(|&(address, listens)| (ip(address), ports(listens)));
    Contact::Reported(Report { listeners: listeners.collect() })
}

/// With the WAN cut, and every pod of the shop listening.
pub fn cut_off() -> Reach {
    Reach {
        own: vec![net("10.127.0.2/32"), net("10.160.0.0/24")],
        contacts: BTreeMap::from([
            (net("10.160.0.0/24"), reported(&[(OWN, true), (OWN_TOO, true)])),
            (net("10.160.1.0/24"), reported(&[(PEER, true)])),
        ]),
        overlay_cidrs: vec![net("10.127.0.0/16"), net("10.160.0.0/12")],
        gateway_networks: vec![net("10.0.0.0/16")],
        lans: vec![net("192.168.1.5/24")],
        has_hub: false,
    }
}

pub fn endpoint(address: &str, is_ready: bool) -> Value {
    let node = match address {
        OWN | OWN_TOO => Some("own"),
        PEER => Some("peer"),
        FAR => Some("far"),
        CLOUD => Some("cloud"),
        _ => None,
    };
    json!({"addresses": [address], "conditions": {"ready": is_ready}, "nodeName": node})
}

pub fn ready(addresses: &[&str]) -> Vec<Value> {
    addresses.iter().map(|address| endpoint(address, true)).collect()
}

/// `name` is `namespace/name`. Unless `spec` says otherwise it is at 172.20.0.7, and leads from port
/// 80 and NodePort 30080 to 8080.
pub fn add(catalog: &mut Catalog, name: &str, spec: Value, endpoints: Vec<Value>) {
    let (namespace, name) = name.split_once('/').unwrap();
    let ports = json!([{"name": "web", "port": 80, "nodePort": 30080}]);
    let mut whole = json!({"clusterIP": "172.20.0.7", "ports": ports});
    whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    let protocol = whole["ports"][0]["protocol"].clone();
    let status = whole.as_object_mut().unwrap().remove("status");
    let service = json!({"metadata": {}, "spec": whole, "status": status});
    let service = api::service(serde_json::from_value(service).unwrap());
    catalog.services.insert(Name::new(namespace, name), service.unwrap());
    let slice = json!({
        "metadata": {"namespace": namespace, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": "web", "port": 8080, "protocol": protocol}],
        "endpoints": endpoints,
    });
    let slice = api::slice(serde_json::from_value(slice).unwrap());
    catalog.slices.insert(Name::new(namespace, &format!("{name}-1")), slice.unwrap());
}

pub fn with_till(spec: Value, endpoints: Vec<Value>) -> Catalog {
    let mut catalog = Catalog::default();
    add(&mut catalog, "shop/till", spec, endpoints);
    catalog
}
