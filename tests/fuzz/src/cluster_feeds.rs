//! The rules that a hub sends, and the queries that pods send to a node that is cut off.

use std::sync::LazyLock;

use netpol::nftables::{BridgePorts, Endpoint, Ruleset};
use netpol::rules::{PodId, Rules};
use service_proxy::catalog::Catalog;
use service_proxy::dns::{self, Outcome, Zone};
use service_proxy::reach::Reach;
use test_support::formats::documents;

use crate::{Parser, texts};

pub const POLICY_UPDATES: Parser = Parser {
    name: "policy-updates",
    seeds: || vec![texts("1/policy-updates.json").join(&b'\n')],
    check: policy_updates,
};
pub const DNS: Parser = Parser { name: "dns", seeds: dns_seeds, check: query };

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    serde_json::from_value(documents("1/autonomy-services.json")[0]["catalog"].take()).unwrap()
});

/// Each line is an update, after which the node's scripts are made.
fn policy_updates(bytes: &[u8]) -> bool {
    let mut rules = Rules::default();
    let mut applied = Ruleset::new(&rules, &BridgePorts::default());
    for update in bytes.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice) {
        rules.apply(update);
        let ids =
            rules.pods.iter().map(|(name, pod)| PodId { name: name.clone(), uid: pod.uid.clone() });
        let ids = Vec::from_iter(ids);
        let address = [10, 160, 0, 2].into();
        let pods = ids.iter().map(|pod| Endpoint {
            pod,
            address,
            interface: "veth0",
            mac: "02:00:00:00:00:01",
        });
        let ruleset =
            Ruleset::new(&rules, &BridgePorts { pods: pods.collect(), unknown: Vec::new() });
        assert!(!ruleset.whole().is_empty());
        ruleset.since(&applied);
        applied = ruleset;
    }
    rules != Rules::default()
}

fn dns_seeds() -> Vec<Vec<u8>> {
    let query = |(name, kind): (&str, u8)| {
        let mut bytes = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in name.split('.') {
            bytes.push(label.len() as u8);
            bytes.extend(label.as_bytes());
        }
        bytes.extend([0, 0, kind, 0, 1]);
        bytes
    };
    let questions = [
        ("till.shop.svc.cluster.local", 1),
        ("pay.shop.svc.cluster.local", 1),
        ("_web._tcp.till.shop.svc.cluster.local", 33),
        ("10-0-0-1.shop.pod.cluster.local", 1),
        ("7.0.20.172.in-addr.arpa", 12),
    ];
    questions.map(query).into()
}

/// An answer belongs to its query, and is never itself taken for a query.
fn query(bytes: &[u8]) -> bool {
    let Some(request) = dns::parse_request(bytes) else { return false };
    let zone = Zone { domain: "cluster.local", catalog: &CATALOG, reach: &Reach::default() };
    if let Outcome::Answer(answer) | Outcome::Alias(answer, _) = zone.answer(&request) {
        assert_eq!(answer.metadata.id, request.metadata.id);
        assert!(dns::parse_request(&answer.to_vec().unwrap_or_default()).is_none());
    }
    true
}
