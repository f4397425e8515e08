//! Random objects from a small vocabulary, so that selectors and ports often meet.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::cluster;

pub const NAMESPACES: [&str; 3] = ["x", "x-y", "y"];
pub const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];
pub const PORTS: [u16; 4] = [79, 80, 81, 82];
pub const PODS: u8 = 9;
const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 2] = ["a", "b"];
const PORT_NAMES: [&str; 2] = ["web", "dns"];
const BLOCKS: [(&str, &[&str]); 6] = [
    ("0.0.0.0/0", &["10.0.0.0/8", "10.0.1.0/24", "192.0.2.1/32"]),
    ("10.0.0.0/16", &["10.0.0.0/24", "10.0.0.0/23", "10.0.1.4/30"]),
    ("10.0.1.7/24", &["10.0.1.0/30", "10.0.1.6/32"]),
    ("10.0.0.2/32", &[]),
    ("192.0.2.0/24", &["192.0.2.0/31"]),
    ("::/0", &["fd00::/8"]),
];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn up_to(rng: &mut Rng, most: usize, mut make: impl FnMut(&mut Rng) -> Value) -> Value {
    (0..rng.usize(..=most)).map(|_| make(rng)).collect()
}

/// Each field is left out at times.
fn some_of<const N: usize>(rng: &mut Rng, fields: [(&str, Value); N]) -> Value {
    let kept = fields.into_iter().filter(|_| rng.u8(..4) > 0);
    Value::Object(Map::from_iter(kept.map(|(key, value)| (key.to_owned(), value))))
}

pub fn labels(rng: &mut Rng) -> Value {
    let labels = KEYS.map(|key| (key, json!(pick(rng, &VALUES))));
    some_of(rng, labels)
}

fn selector(rng: &mut Rng) -> Value {
    let expression = |rng: &mut Rng| {
        let key = pick(rng, &KEYS);
        match pick(rng, &["In", "NotIn", "Exists", "DoesNotExist"]) {
            operator @ ("In" | "NotIn") => {
                json!({"key": key, "operator": operator, "values": VALUES[..rng.usize(1..=2)]})
            }
            operator => json!({"key": key, "operator": operator}),
        }
    };
    match rng.u8(..4) {
        0 => json!({}),
        1 => json!({"matchLabels": {pick(rng, &KEYS): pick(rng, &VALUES)}}),
        2 => json!({"matchExpressions": up_to(rng, 2, expression)}),
        _ => {
            json!({"matchLabels": {KEYS[0]: pick(rng, &VALUES)}, "matchExpressions": [expression(rng)]})
        }
    }
}

/// A third of them are on a node with another CNI.
pub fn pod(rng: &mut Rng, number: u8) -> Value {
    let name = format!("{}/pod-{number}", NAMESPACES[usize::from(number / 3)]);
    let mut pod = cluster::pod(&name, &format!("10.0.{}.{}", rng.u8(..3), number + 2));
    let port = |rng: &mut Rng| {
        let mut port = json!({"name": pick(rng, &PORT_NAMES), "containerPort": pick(rng, &PORTS)});
        if rng.bool() {
            port["protocol"] = pick(rng, &PROTOCOLS).into();
        }
        port
    };
    pod["metadata"]["uid"] = rng.u64(..).to_string().into();
    pod["metadata"]["labels"] = labels(rng);
    pod["spec"]["containers"] =
        json!([{"ports": up_to(rng, 3, port)}, {"ports": up_to(rng, 1, port)}]);
    match rng.u8(..12) {
        0 => pod["spec"]["hostNetwork"] = true.into(),
        1 => pod["status"]["phase"] = "Succeeded".into(),
        _ => {}
    }
    pod
}

fn peer(rng: &mut Rng) -> Value {
    match rng.u8(..4) {
        0 => json!({"podSelector": selector(rng)}),
        1 => json!({"namespaceSelector": selector(rng)}),
        2 => json!({"namespaceSelector": selector(rng), "podSelector": selector(rng)}),
        _ => {
            let (cidr, inner) = pick(rng, &BLOCKS);
            let except = Vec::from_iter(inner.iter().filter(|_| rng.bool()));
            json!({"ipBlock": {"cidr": cidr, "except": except}})
        }
    }
}

fn port(rng: &mut Rng) -> Value {
    let number = pick(rng, &PORTS);
    let mut port = match rng.u8(..6) {
        0 => json!({}),
        1 | 2 => json!({"port": pick(rng, &PORT_NAMES)}),
        3 => json!({"port": number, "endPort": number + rng.u16(..3)}),
        _ => json!({"port": number}),
    };
    if rng.bool() {
        port["protocol"] = pick(rng, &PROTOCOLS).into();
    }
    port
}

pub fn policy(rng: &mut Rng) -> Value {
    let rules = |rng: &mut Rng, peers: &str| {
        up_to(rng, 2, |rng| {
            let fields = [(peers, up_to(rng, 3, peer)), ("ports", up_to(rng, 3, port))];
            some_of(rng, fields)
        })
    };
    let types: &[&[&str]] = &[&["Ingress"], &["Egress"], &["Ingress", "Egress"]];
    let fields = [
        ("podSelector", selector(rng)),
        ("policyTypes", json!(pick(rng, types))),
        ("ingress", rules(rng, "from")),
        ("egress", rules(rng, "to")),
    ];
    let spec = some_of(rng, fields);
    cluster::policy(&format!("{}/policy-{}", pick(rng, &NAMESPACES), rng.u8(..2)), spec)
}

/// It selects every pod of its namespace, and allows one port in each direction.
pub fn single_port_spec(rng: &mut Rng) -> Value {
    let mut rules = |peers: &str| {
        let port = json!({"protocol": pick(rng, &PROTOCOLS[..2]), "port": pick(rng, &PORTS)});
        json!([{peers: up_to(rng, 2, peer), "ports": [port]}])
    };
    json!({"podSelector": {}, "ingress": rules("from"), "egress": rules("to")})
}
