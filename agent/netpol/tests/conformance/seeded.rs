//! Random clusters, changed at random. After each change, every connection must fare in the nodes'
//! tables, and in `policy explain`, as the reference says.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use fastrand::Rng;
use nodegraft_netpol::Name;
use nodegraft_netpol::explain::{Flow, Party, PolicySet};
use nodegraft_netpol::pod::{Pod, Protocol};
use nodegraft_netpol::policy::{Direction, Policy};
use proptest::prelude::any;
use serde_json::json;

use crate::cluster::{self, NODES, Simulation, address_of, name_of, parse};
use crate::random::{self, NAMESPACES, PODS, PORTS, PROTOCOLS};
use crate::reference::{Connection, Objects};

const OUTSIDE: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

fn change(cluster: &mut Simulation, rng: &mut Rng) {
    let number = rng.u8(..PODS);
    match rng.u8(..10) {
        0 => cluster.set_namespace(rng.choice(NAMESPACES).unwrap(), random::labels(rng)),
        1 => cluster.delete_pod(&name_of(&random::pod(rng, number))),
        2 | 3 => cluster.run_pod(&random::pod(rng, number)),
        4 => {
            if let Some(mut pod) = rng.choice(cluster.pods.values()).cloned() {
                pod["metadata"]["labels"] = random::labels(rng);
                cluster.schedule(&pod);
            }
        }
        5 => cluster.delete_policy(&name_of(&random::policy(rng))),
        6 => cluster.connect(rng.usize(..NODES.len())),
        _ => cluster.set_policy(random::policy(rng)),
    }
}

fn explains_as_allowed(
    set: &PolicySet,
    pods: &BTreeMap<Name, Pod>,
    connection: Connection,
) -> bool {
    let party =
        |address| Party { address, pod: pods.iter().find(|(_, pod)| pod.address == Some(address)) };
    let flow = Flow {
        source: party(connection.source),
        destination: party(connection.destination),
        protocol: Protocol::parse(Some(connection.protocol)).unwrap(),
        port: connection.port,
    };
    Direction::ALL.iter().all(|&direction| set.decide(&flow, direction).is_allowed())
}

/// Counts the connections by their verdict.
fn compare(cluster: &Simulation, rng: &mut Rng, counts: &mut BTreeMap<bool, usize>) {
    let all = Objects {
        namespaces: cluster.namespaces.values().collect(),
        pods: cluster.pods.values().collect(),
        policies: cluster.policies.values().collect(),
    };
    let set = PolicySet {
        default_deny_nodes: Default::default(),
        namespaces: cluster
            .namespaces
            .iter()
            .map(|(name, object)| (name.clone(), parse(&object["metadata"]["labels"])))
            .collect(),
        policies: cluster
            .policies
            .iter()
            .map(|(name, policy)| (name.clone(), Policy::of(&parse(policy))))
            .collect(),
    };
    let pods =
        cluster.pods.iter().filter_map(|(name, pod)| Some((name.clone(), Pod::of(parse(pod))?)));
    let pods = BTreeMap::from_iter(pods);

    let ours = Vec::from_iter(cluster.nodes.iter().flat_map(|node| node.running.keys().copied()));
    let elsewhere =
        cluster.pods.values().map(address_of).filter(|address| address.octets()[2] == 2);
    let addresses = Vec::from_iter(ours.iter().copied().chain(elsewhere).chain(OUTSIDE));
    for &source in &addresses {
        for &destination in &addresses {
            let protocol = if rng.bool() { "TCP" } else { rng.choice(PROTOCOLS).unwrap() };
            let connection =
                Connection { source, destination, protocol, port: rng.choice(PORTS).unwrap() };
            let shown = || {
                format!("{connection:?} in {:#}", json!([all.namespaces, all.pods, all.policies]))
            };

            // Our nodes enforce only their own pods' policies.
            let enforced = all.allow_only_at(connection, |address| ours.contains(&address));
            assert_eq!(cluster.forwards(connection), enforced, "{}", shown());
            *counts.entry(enforced).or_default() += 1;
            if source != destination {
                let allowed = all.allow_only_at(connection, |_| true);
                assert_eq!(explains_as_allowed(&set, &pods, connection), allowed, "{}", shown());
            }
        }
    }
}

#[test]
fn the_tables_and_explain_agree_with_the_reference_through_any_changes() {
    let mut counts = BTreeMap::new();
    test_support::property::check(60, any::<u64>(), |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut cluster = Simulation::connected();
        for name in NAMESPACES {
            cluster.set_namespace(name, random::labels(rng));
        }
        for number in 0..PODS {
            cluster.run_pod(&random::pod(rng, number));
        }
        for _ in 0..12 {
            (0..rng.u8(1..4)).for_each(|_| change(&mut cluster, rng));
            cluster.settle();
            compare(&cluster, rng, &mut counts);
        }
    });
    assert!(counts[&false] * 10 > counts[&true], "the policies have tested little: {counts:?}");
}

#[test]
fn so_they_do_for_pods_under_many_policies_that_are_looked_up_by_port() {
    let mut counts = BTreeMap::new();
    test_support::property::check(10, any::<u64>(), |seed| {
        let rng = &mut Rng::with_seed(seed);
        let mut cluster = Simulation::connected();
        for name in NAMESPACES {
            cluster.set_namespace(name, random::labels(rng));
        }
        let mut indexed = cluster::pod("x/indexed", "10.0.0.99");
        indexed["metadata"]["labels"] = random::labels(rng);
        cluster.run_pod(&indexed);
        for number in 0..PODS {
            cluster.run_pod(&random::pod(rng, number));
        }
        for _ in 0..3 {
            for number in 0..8 {
                let spec = random::single_port_spec(rng);
                cluster.set_policy(cluster::policy(&format!("x/port-{number}"), spec));
            }
            cluster.set_policy(random::policy(rng));
            cluster.settle();
            assert!(cluster.nodes[0].ruleset().whole()[1].contains("dport vmap"));
            compare(&cluster, rng, &mut counts);
        }
    });
    assert!(counts[&false] > 0 && counts[&true] > 0, "{counts:?}");
}
