//! What the gateway writes in the VPC's route tables, and how it changes hands.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aws::ec2::Write;
use cluster::election::LeaderElector;
use cluster::overlay_peers::PeerSpec;
use mesh::map::Role;
use model::config::HubConfig;
use nodegraft_hub::control::PeerCache;
use nodegraft_hub::gateway::{ELECTION, Gateway, RouteState, VpcRoutes};
use nodegraft_hub::relay::PeerRegistry;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};

use crate::support::*;

pub const TABLES: [&str; 2] = ["rtb-main", "rtb-balancer"];
pub const NODE_CIDR: &str = "10.127.0.0/24";
pub const POD_CIDR: &str = "10.160.0.0/16";

pub fn routing_config() -> HubConfig {
    HubConfig { route_tables: TABLES.map(Into::into).into(), ..config_of(NODE_CIDR, POD_CIDR) }
}

/// A running gateway, whose name is that of its interface.
struct Hub {
    gateway: Rc<Gateway<FakeVpc>>,
    link: Link,
    hears_nodes: Rc<Cell<bool>>,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Hub {
    fn start(api: &FakeApi, vpc: &FakeVpc, interface: &str) -> Self {
        let registry = Arc::new(PeerRegistry::default());
        let peers = Arc::new(PeerCache::new(registry.clone()));
        for known in ["eni-a", "eni-b"] {
            peers.insert(
                known,
                &PeerSpec { interfaces: vec![known.into()], ..PeerSpec::blank(Role::Hub) },
            );
        }
        let routes = VpcRoutes::new(vpc.seen_from(interface), &routing_config());
        let gateway = Rc::new(Gateway::new(interface, routes, peers, registry.clone()));
        let hears_nodes = Rc::new(Cell::new(true));
        spawn_local(ping_from_nodes(registry, hears_nodes.clone()));

        let link = api.hub_link();
        let elector = LeaderElector::new(link.client.clone(), ELECTION, interface);
        let (stop, stopped) = oneshot::channel();
        let served = gateway.clone();
        let task =
            spawn_local(async move { served.serve(elector, async { _ = stopped.await }).await });
        Self { gateway, link, hears_nodes, stop, task }
    }

    async fn stop(self) {
        self.stop.send(()).unwrap();
        self.task.await.unwrap();
    }
}

async fn ping_from_nodes(registry: Arc<PeerRegistry>, are_heard: Rc<Cell<bool>>) {
    loop {
        if are_heard.get() {
            registry.note_activity();
        }
        advance(10).await;
    }
}

async fn until_routes_are_at(vpc: &FakeVpc, interface: &str) -> Duration {
    eventually(interface, || vpc.targets() == [interface; 4]).await
}

/// The leader at `eni-a`, and a standby at `eni-b`.
async fn pair(api: &FakeApi) -> (FakeVpc, Hub, Hub) {
    let vpc = FakeVpc::new(&TABLES);
    let leader = Hub::start(api, &vpc, "eni-a");
    until_routes_are_at(&vpc, "eni-a").await;
    let standby = Hub::start(api, &vpc, "eni-b");
    advance(20).await;
    assert!(leader.gateway.is_leader() && !standby.gateway.is_leader());
    vpc.state().writes.clear();
    (vpc, leader, standby)
}

#[test]
fn only_a_route_to_a_hub_is_the_hubs_own() {
    simulate(async {
        let vpc = FakeVpc::new(&["rtb"]);
        let firewall = route("10.3.0.0/16", "eni-firewall");
        let narrower = route("10.4.1.0/24", "tgw");
        let vpn = route("10.5.0.0/16", "vgw");
        vpc.state().tables[0].routes = vec![
            route("10.1.0.0/16", "vgw"),
            route("10.1.0.0/16", "eni-own"),
            route("10.2.0.0/16", "eni-other"),
            firewall.clone(),
            vpn.clone(),
            narrower.clone(),
            route("10.0.0.0/8", "tgw"),
        ];
        let subnet =
            |number| config_of(&format!("10.{number}.0.0/16"), POD_CIDR).node_subnets.remove(0);
        let config = HubConfig {
            node_subnets: (1..=5).map(subnet).collect(),
            pod_subnets: Vec::new(),
            route_tables: vec!["rtb".into()],
            ..config()
        };
        let routes = VpcRoutes::new(vpc.seen_from("eni-own"), &config);
        let observed = routes.observe(&["eni-other".into()].into()).await.unwrap();
        assert_eq!(
            observed.into_iter().map(|route| route.state).collect::<Vec<_>>(),
            [
                RouteState::Here,
                RouteState::AtAnotherHub,
                RouteState::Foreign(firewall),
                RouteState::Missing,
                RouteState::Foreign(narrower),
                RouteState::Foreign(vpn)
            ]
        );
    });
}

#[test]
fn foreign_routes_and_unlisted_tables_are_left_through_a_change_of_hands() {
    simulate(async {
        let api = FakeApi::new();
        let vpc = FakeVpc::new(&["rtb-main", "rtb-balancer", "rtb-unlisted"]);
        let main = vec![route(NODE_CIDR, "eni-appliance"), route("10.200.0.0/16", "eni-a")];
        let balancer = vec![route(POD_CIDR, "tgw"), route("10.127.0.0/25", "eni-appliance")];
        vpc.state().tables[0].routes = main.clone();
        vpc.state().tables[1].routes = balancer.clone();
        for interface in ["eni-a", "eni-b"] {
            let hub = Hub::start(&api, &vpc, interface);
            advance(40).await;
            hub.stop().await;
            let tables = &vpc.state().tables;
            assert_eq!(tables[0].routes, [&main[..], &[route(POD_CIDR, interface)]].concat());
            assert_eq!(tables[1].routes, [&balancer[..], &[route(NODE_CIDR, interface)]].concat());
            assert_eq!(tables[2].routes, []);
        }
    });
}

#[test]
fn lost_and_stale_routes_are_corrected_and_correct_ones_are_not_written() {
    simulate(async {
        let (vpc, _leader, _standby) = pair(&FakeApi::new()).await;
        vpc.state().tables[0].routes.pop();
        vpc.state().tables[1].routes[0].target = "eni-b".into();
        assert!(until_routes_are_at(&vpc, "eni-a").await.as_secs() <= 30);
        advance(100).await;
        assert_eq!(
            vpc.state().writes,
            [(Write::Create, "eni-a".into()), (Write::Replace, "eni-a".into())]
        );
    });
}

#[test]
fn a_planned_stop_ends_only_once_the_routes_have_moved() {
    simulate(async {
        let (vpc, leader, standby) = pair(&FakeApi::new()).await;
        leader.stop().await;
        assert_eq!(vpc.targets(), ["eni-b"; 4]);
        assert!(standby.gateway.is_leader());
        standby.stop().await;
        assert_eq!(vpc.targets(), ["eni-b"; 4], "the last hub leaves the routes as they are");
    });
}

#[test]
fn the_standby_takes_over_from_a_dead_leader_and_keeps_the_routes_when_that_returns() {
    simulate(async {
        let api = FakeApi::new();
        let (vpc, leader, standby) = pair(&api).await;
        leader.task.abort();
        assert!(until_routes_are_at(&vpc, "eni-b").await.as_secs() < 7);
        let returned = Hub::start(&api, &vpc, "eni-a");
        advance(60).await;
        assert!(standby.gateway.is_leader() && !returned.gateway.is_leader());
        assert_eq!(vpc.targets(), ["eni-b"; 4]);
    });
}

#[test]
fn a_partitioned_leader_steps_down_first_and_does_not_fight() {
    simulate(async {
        let (vpc, leader, standby) = pair(&FakeApi::new()).await;
        leader.link.cut();
        eventually("the standby to lead", || standby.gateway.is_leader()).await;
        assert!(!leader.gateway.is_leader());
        advance(60).await;
        leader.link.restore();
        advance(60).await;
        assert!(!leader.gateway.is_leader());
        assert_eq!(vpc.state().writes, vec![(Write::Replace, "eni-b".to_owned()); 4]);
    });
}

#[test]
fn the_routes_stay_through_an_outage_of_the_api_server() {
    simulate(async {
        let (vpc, leader, standby) = pair(&FakeApi::new()).await;
        leader.link.cut();
        standby.link.cut();
        advance(120).await;
        assert!(!leader.gateway.is_leader() && !standby.gateway.is_leader());
        standby.link.restore();
        advance(2).await;
        leader.link.restore();
        advance(30).await;
        assert!(leader.gateway.is_leader());
        assert_eq!(vpc.state().writes, []);
    });
}

#[test]
fn a_leader_that_hears_no_node_gives_way_only_to_one_that_does() {
    simulate(async {
        let (vpc, leader, standby) = pair(&FakeApi::new()).await;
        standby.hears_nodes.set(false);
        advance(20).await;
        leader.hears_nodes.set(false);
        advance(60).await;
        assert_eq!(vpc.state().writes, []);
        standby.hears_nodes.set(true);
        let took = until_routes_are_at(&vpc, "eni-b").await;
        assert!(took.as_secs() >= 10, "it had been fit for only {took:?}");
    });
}

#[test]
fn a_leader_whose_packets_ec2_drops_gives_way() {
    simulate(async {
        let (vpc, _leader, _standby) = pair(&FakeApi::new()).await;
        vpc.state().checked.insert("eni-a".into());
        until_routes_are_at(&vpc, "eni-b").await;
    });
}

#[test]
fn a_leader_that_cannot_take_the_routes_gives_way() {
    simulate(async {
        let api = FakeApi::new();
        let vpc = FakeVpc::new(&TABLES);
        vpc.state().forbidden.insert("eni-a".into());
        let leader = Hub::start(&api, &vpc, "eni-a");
        eventually("a leader", || leader.gateway.is_leader()).await;
        let _standby = Hub::start(&api, &vpc, "eni-b");
        assert!(until_routes_are_at(&vpc, "eni-b").await.as_secs() < 25);
    });
}

#[test]
fn failed_writes_are_retried_with_growing_delays_that_differ() {
    simulate(async {
        let vpc = FakeVpc::new(&TABLES);
        vpc.state().forbidden.insert("eni-a".into());
        let _hub = Hub::start(&FakeApi::new(), &vpc, "eni-a");
        advance(300).await;
        let delays: Vec<_> =
            vpc.state().describes.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let last = &delays[delays.len() - 5..];
        assert!(delays[0] < Duration::from_secs(1), "{delays:?}");
        assert!(last.iter().all(|delay| (15..=30).contains(&delay.as_secs())), "{delays:?}");
        assert!(last.iter().any(|delay| *delay != last[0]), "{delays:?}");
        vpc.state().forbidden.clear();
        until_routes_are_at(&vpc, "eni-a").await;
    });
}

#[test]
fn a_deleted_table_is_reported_and_the_others_still_fail_over() {
    simulate(async {
        let api = FakeApi::new();
        let (vpc, leader, _standby) = pair(&api).await;
        vpc.state().tables.pop();
        leader.task.abort();
        eventually("the other table's routes", || vpc.targets() == ["eni-b"; 2]).await;

        let routes = VpcRoutes::new(vpc.seen_from("eni-b"), &routing_config());
        let problem = nodegraft_hub::check::route_tables(&routes, None).await.unwrap_err();
        assert_eq!(problem.cause, "us-west-2 has no rtb-balancer");
    });
}

#[test]
fn a_leader_that_finds_none_of_its_tables_gives_way() {
    simulate(async {
        let api = FakeApi::new();
        let misled = Hub::start(&api, &FakeVpc::new(&[]), "eni-a");
        eventually("a leader", || misled.gateway.is_leader()).await;
        let vpc = FakeVpc::new(&TABLES);
        let _standby = Hub::start(&api, &vpc, "eni-b");
        until_routes_are_at(&vpc, "eni-b").await;
    });
}
