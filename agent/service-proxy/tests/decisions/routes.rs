//! Which endpoints get a Service's calls.

use netpol::pod::Protocol;
use nodegraft_service_proxy::catalog::Catalog;
use nodegraft_service_proxy::nftables;
use nodegraft_service_proxy::plan::{self, Backends, Flow, Frontend, Plan, Route};
use nodegraft_service_proxy::reach::{Contact, Reach};
use serde_json::{Value, json};

use crate::shop::*;

fn plan(catalog: &Catalog, reach: &Reach) -> Plan {
    Plan::new(catalog, reach, &host(), &Backends::new())
}

fn route(plan: &Plan, address: Option<&str>, port: u16) -> Option<Route> {
    plan.routes.get(&Frontend { address: address.map(ip), protocol: Protocol::Tcp, port }).cloned()
}

fn addresses(backends: &Backends) -> Vec<String> {
    backends.iter().map(|backend| backend.ip().to_string()).collect()
}

fn served(endpoints: Vec<Value>, reach: &Reach) -> Vec<String> {
    let plan = plan(&with_till(json!({}), endpoints), reach);
    addresses(&route(&plan, Some("172.20.0.7"), 80).unwrap().backends)
}

fn with_peer(contact: Contact) -> Reach {
    let mut reach = cut_off();
    reach.contacts.insert(net("10.160.1.0/24"), contact);
    reach
}

#[test]
fn a_cut_leaves_the_sites_endpoints_and_the_machines_on_its_lan() {
    let all = ready(&[OWN, PEER, FAR, CLOUD, "10.0.9.9", "192.168.1.9"]);
    assert_eq!(served(all, &cut_off()), [OWN, PEER, "192.168.1.9"]);
    assert!(served(ready(&[FAR, CLOUD]), &cut_off()).is_empty());
}

#[test]
fn with_a_hub_the_vpc_and_the_sites_that_are_online_are_served_too() {
    let mut reach = Reach { has_hub: true, ..cut_off() };
    assert_eq!(served(ready(&[OWN, FAR, CLOUD]), &reach), [CLOUD, OWN]);
    reach.contacts.insert(net("10.160.2.0/24"), Contact::Online);
    assert_eq!(served(ready(&[OWN, FAR, CLOUD]), &reach), [CLOUD, OWN, FAR]);
    assert!(served(vec![endpoint(CLOUD, false)], &reach).is_empty());
}

#[test]
fn a_pod_that_is_gone_or_deaf_gives_way_to_one_that_listens() {
    for peer in [reported(&[]), reported(&[(PEER, false)]), Contact::Tunnel] {
        assert_eq!(served(ready(&[OWN, PEER]), &with_peer(peer)), [OWN]);
    }
    assert!(served(ready(&[PEER]), &with_peer(reported(&[]))).is_empty());
    assert_eq!(served(ready(&[PEER]), &with_peer(Contact::Tunnel)), [PEER]);
}

#[test]
fn pods_that_an_earlier_cut_has_left_unready_serve_unless_a_ready_one_does() {
    let all_unready = vec![endpoint(OWN, false), endpoint(PEER, false), endpoint(CLOUD, true)];
    assert_eq!(served(all_unready.clone(), &cut_off()), [OWN, PEER]);
    assert!(plan(&with_till(json!({}), all_unready), &cut_off()).overrules_readiness);

    let one_ready = vec![endpoint(OWN, false), endpoint(PEER, true)];
    assert_eq!(served(one_ready.clone(), &cut_off()), [PEER]);
    assert_eq!(served(one_ready.clone(), &with_peer(reported(&[(PEER, false)]))), [OWN]);
    assert!(!plan(&with_till(json!({}), one_ready), &cut_off()).overrules_readiness);
}

#[test]
fn a_local_policy_keeps_its_calls_on_the_node() {
    let internal = with_till(json!({"internalTrafficPolicy": "Local"}), ready(&[OWN, PEER]));
    let internal = plan(&internal, &cut_off());
    assert_eq!(addresses(&route(&internal, Some("172.20.0.7"), 80).unwrap().backends), [OWN]);
    assert_eq!(addresses(&route(&internal, None, 30080).unwrap().backends), [OWN, PEER]);

    let external = with_till(json!({"externalTrafficPolicy": "Local"}), ready(&[PEER]));
    let node_port = route(&plan(&external, &cut_off()), None, 30080).unwrap();
    assert_eq!(node_port.for_outsiders, Some(Backends::new()));
    assert_eq!(addresses(&node_port.backends), [PEER]);
}

#[test]
fn the_api_servers_address_is_never_served_and_no_service_takes_anothers() {
    let mut catalog = with_till(json!({}), ready(&[OWN]));
    add(&mut catalog, "default/kubernetes", json!({"clusterIP": "172.20.0.1"}), ready(&[OWN]));
    for (name, own) in [("a/greedy", "172.20.0.8"), ("z/greedy", "172.20.0.9")] {
        let greedy = json!({"clusterIP": own, "externalIPs": ["172.20.0.1", "172.20.0.7"]});
        add(&mut catalog, name, greedy, ready(&[PEER]));
    }
    let plan = plan(&catalog, &cut_off());
    assert_eq!(route(&plan, Some("172.20.0.1"), 80), None);
    assert_eq!(addresses(&route(&plan, Some("172.20.0.7"), 80).unwrap().backends), [OWN]);
}

#[test]
fn queries_go_to_the_node_only_while_none_of_the_clusters_servers_works() {
    let ports = json!([{"name": "web", "port": 53, "protocol": "UDP"}]);
    let spec = json!({"clusterIP": "172.20.0.10", "ports": ports});
    let catalog = with_till(spec, ready(&[CLOUD, PEER]));
    let servers = plan::dns_servers(&catalog, &cut_off(), &host());
    assert_eq!(servers, [format!("{PEER}:8080").parse().unwrap()]);

    let backends = |working: &Backends| {
        let plan = Plan::new(&catalog, &cut_off(), &host(), working);
        assert_eq!(plan.dns_judged_as.unwrap().ip(), &ip(CLOUD));
        addresses(&route(&plan, Some("172.20.0.10"), 53).unwrap().backends)
    };
    assert_eq!(backends(&servers.into_iter().collect()), [PEER]);
    assert_eq!(backends(&Backends::new()), ["10.127.0.2"]);
}

#[test]
fn only_a_flow_that_leads_nowhere_and_can_begin_again_is_forgotten() {
    let ports = json!([{"name": "web", "port": 80, "nodePort": 30080, "protocol": "UDP"}]);
    let mut catalog = with_till(json!({"ports": ports}), ready(&[OWN, CLOUD]));
    add(&mut catalog, "shop/web", json!({}), ready(&[OWN, CLOUD]));
    let plan = plan(&catalog, &cut_off());
    for (protocol, dialled, led_to, is_answered, is_stale) in [
        (Protocol::Udp, "172.20.0.7:80", "10.0.8.2:8080", true, true),
        (Protocol::Udp, "172.20.0.7:80", "172.20.0.7:80", false, true),
        (Protocol::Udp, "172.20.0.7:80", "10.160.0.2:8080", true, false),
        (Protocol::Udp, "192.168.1.5:30080", "10.0.8.2:8080", true, true),
        (Protocol::Udp, "192.168.1.9:30080", "192.168.1.9:30080", true, false),
        (Protocol::Tcp, "172.20.0.7:80", "10.0.8.2:8080", true, false),
        (Protocol::Tcp, "172.20.0.7:80", "10.0.8.2:8080", false, true),
    ] {
        let (dialled, led_to) = (dialled.parse().unwrap(), led_to.parse().unwrap());
        let flow = Flow { protocol, dialled, led_to, is_answered };
        assert_eq!(plan.is_stale(&flow, &[ip("192.168.1.5")]), is_stale, "{flow:?}");
    }
}

#[test]
fn the_whole_script() {
    let ingress = json!([{"ip": "192.168.1.240"}, {"ip": "192.168.1.241", "ipMode": "Proxy"}]);
    let spec = json!({
        "externalTrafficPolicy": "Local",
        "sessionAffinity": "ClientIP",
        "loadBalancerSourceRanges": [" 192.168.1.0/25", "fd00::/8"],
        "status": {"loadBalancer": {"ingress": ingress}},
    });
    let mut catalog = with_till(spec, ready(&[OWN, PEER]));
    let ports = json!([{"name": "web", "port": 80}]);
    for (name, address, pods) in [
        ("shop/web", "172.20.0.8", &[OWN, OWN_TOO, PEER][..]),
        ("shop/bank", "172.20.0.9", &[CLOUD]),
    ] {
        add(&mut catalog, name, json!({"clusterIP": address, "ports": ports}), ready(pods));
    }
    let script = nftables::script(&plan(&catalog, &cut_off()), &host());
    insta::assert_snapshot!(script.replace(" ip nodegraft-services ", " "));
}

#[test]
fn ports_addresses_and_endpoints_cannot_multiply_without_a_bound() {
    let mut catalog = with_till(json!({}), ready(&[OWN]));
    let addresses = |net: &str, count| {
        Vec::from_iter(net.parse::<ipnet::Ipv4Net>().unwrap().hosts().take(count))
    };
    let endpoint = |address| json!({"addresses": [address]});
    let endpoints = addresses("192.168.0.0/22", 1000).into_iter().map(endpoint).collect();
    let spec = json!({"clusterIP": "172.20.0.8", "externalIPs": addresses("203.0.0.0/16", 10_000)});
    add(&mut catalog, "a/wide", spec, endpoints);
    let plan = plan(&catalog, &cut_off());
    assert!(plan.is_incomplete);
    assert_eq!(route(&plan, Some("172.20.0.8"), 80).unwrap().backends.len(), plan::MAX_BACKENDS);
    assert!(route(&plan, Some("172.20.0.7"), 80).is_some());
    assert!(plan.routes.len() * plan::MAX_BACKENDS <= plan::MAX_RULES);
}
