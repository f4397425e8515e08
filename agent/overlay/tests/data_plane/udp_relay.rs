//! The hub's relay over UDP. Machines 0 and 1 are nodes with no direct path, and 2 is their hub.

use std::net::SocketAddr;
use std::time::Duration;

use mesh::map::Role;
use mesh::path::Time;
use mesh::relay::{Datagram, Kind, RelayKey};

use crate::network::{Simulation, is_wireguard_data};
use crate::packets::{self, noise};

const HUB: usize = 2;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn stranger() -> SocketAddr {
    "203.0.113.9:999".parse().unwrap()
}

fn fleet(roles: &[Role]) -> Simulation {
    Simulation { direct_works: false, ..Simulation::new(roles) }
}

async fn relayed_pair() -> Simulation {
    let mut simulation = fleet(&[Role::Node, Role::Node, Role::Hub]);
    (0..2).for_each(|node| simulation.attach(node, HUB));
    assert_eq!(simulation.converse(seconds(1)).await, Duration::ZERO);
    assert_eq!(udp_mtus(&simulation), [Some(1420); 2]);
    simulation
}

/// `None` for a node that does not send by the UDP relay.
fn udp_mtus(simulation: &Simulation) -> [Option<u16>; 2] {
    [(0, 1), (1, 0)].map(|(from, to)| {
        let peer = simulation.machines[to].member.address;
        Some(simulation.machines[from].plane.path_status(peer, Time::ZERO)?.udp_relay?.mtu)
    })
}

/// The last datagram of that kind that names machine 0 as its source.
fn last_sent(simulation: &Simulation, kind: Kind) -> Vec<u8> {
    let source = simulation.machines[0].member.address;
    let matches = |bytes: &&Vec<u8>| {
        Datagram::parse(bytes).is_some_and(|sent| (sent.kind, sent.source) == (kind, source))
    };
    simulation.udp_datagrams().filter(matches).last().unwrap().clone()
}

/// Where the hub sends something when this reaches it.
fn reaction(simulation: &mut Simulation, from: SocketAddr, datagram: Vec<u8>) -> Vec<SocketAddr> {
    simulation.clear_logs();
    simulation.machines[HUB].receive_udp(from, datagram);
    simulation.settle();
    simulation.udp_log.iter().map(|send| send.to).collect()
}

#[tokio::test(start_paused = true)]
async fn a_stream_crosses_the_hub_in_batches_and_goes_on_past_many_leases() {
    let mut simulation = relayed_pair().await;
    simulation.clear_logs();
    assert_eq!(simulation.converse(seconds(70)).await, Duration::ZERO);
    assert!(!simulation.relayed_datagrams().any(|datagram| is_wireguard_data(datagram)));

    simulation.clear_logs();
    let [near, far, _] = &simulation.machines[..] else { unreachable!() };
    let sent = (0..88).map(|seed| packets::udp(near.pod(), far.pod(), &noise(seed, 1392)));
    let sent = Vec::from_iter(sent);
    sent.iter().for_each(|packet| near.send(packet.clone()));
    simulation.settle();
    assert_eq!(simulation.machines[1].take_delivered(), sent);
    let batches = simulation.udp_log.iter().map(|send| send.datagrams.len());
    assert_eq!(Vec::from_iter(batches), [44; 4]);
    assert!(simulation.udp_datagrams().all(|datagram| datagram.len() == 1472));
    simulation.machines.iter().for_each(|machine| machine.assert_drops([]));
}

#[tokio::test(start_paused = true)]
async fn tcp_takes_over_from_a_silent_relay_and_a_direct_path_from_both() {
    let mut simulation = relayed_pair().await;
    simulation.udp_works = false;
    let outage = simulation.converse(seconds(40)).await;
    assert!(outage > Duration::ZERO && outage <= seconds(2), "{outage:?}");
    assert_eq!(udp_mtus(&simulation), [None; 2]);

    simulation.udp_works = true;
    assert_eq!(simulation.converse(seconds(9)).await, Duration::ZERO);
    assert_eq!(udp_mtus(&simulation), [Some(1420); 2]);

    simulation.direct_works = true;
    assert_eq!(simulation.converse(seconds(5)).await, Duration::ZERO);
    assert!(simulation.is_direct());
    assert_eq!(udp_mtus(&simulation), [None; 2]);
}

#[tokio::test(start_paused = true)]
async fn the_mtu_leaves_room_for_the_header() {
    let mut simulation = relayed_pair().await;
    // A direct path would carry 1,340 bytes there.
    simulation.max_datagram = 1372;
    simulation.converse(seconds(4)).await;
    assert_eq!(udp_mtus(&simulation), [Some(1320); 2]);
    let [near, far, _] = &simulation.machines[..] else { unreachable!() };
    near.send(packets::udp(near.pod(), far.pod(), &noise(1, 1392)));
    simulation.settle();
    assert_eq!(simulation.machines[1].take_delivered().len(), 2, "both fragments");
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_does_not_know_it_is_reached_over_tcp_and_is_sent_no_udp() {
    let mut simulation = fleet(&[Role::Node, Role::Node, Role::Hub]);
    simulation.attach(0, HUB);
    assert_eq!(simulation.converse(seconds(10)).await, Duration::ZERO);
    assert_eq!(udp_mtus(&simulation), [None; 2]);
    simulation.machines.iter().for_each(|machine| machine.assert_drops([]));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_moves_is_bound_again() {
    let mut simulation = relayed_pair().await;
    simulation.machines[0].endpoint = stranger();
    assert!(simulation.converse(seconds(5)).await <= seconds(2));
    assert_eq!(udp_mtus(&simulation), [Some(1420); 2]);
}

#[tokio::test(start_paused = true)]
async fn nothing_that_is_replayed_or_forged_is_forwarded_or_moves_a_binding() {
    let mut simulation = relayed_pair().await;
    assert!(simulation.reaches(0, 1));
    let [request, challenge, data] =
        [Kind::Request, Kind::Challenge, Kind::Forward].map(|kind| last_sent(&simulation, kind));
    simulation.converse(seconds(5)).await;
    let [own, other, hub] = [0, 1, HUB].map(|at| simulation.machines[at].endpoint);

    for datagram in [&request, &challenge, &data] {
        for from in [stranger(), other] {
            assert_eq!(reaction(&mut simulation, from, datagram.clone()), []);
        }
    }
    for at in 0..data.len() {
        let mut altered = data.clone();
        altered[at] ^= 3;
        assert_eq!(reaction(&mut simulation, own, altered), [], "byte {at}");
    }
    // The other node has a key and a bound address, but not this node's.
    let mut forged = data.clone();
    let key = RelayKey::new(simulation.machines[1].relay_secret.as_ref().unwrap());
    key.write(&Datagram::parse(&data).unwrap(), &mut forged);
    for from in [own, other] {
        assert_eq!(reaction(&mut simulation, from, forged.clone()), []);
    }
    // A copy from the node's own address goes where the first went, and ends there.
    assert_eq!(reaction(&mut simulation, own, data), [other]);
    assert!(simulation.machines[1].take_delivered().is_empty());

    simulation.machines[0].receive_udp(hub, challenge);
    assert_eq!(simulation.converse(seconds(1)).await, Duration::ZERO);
    assert_eq!(udp_mtus(&simulation), [Some(1420); 2]);
    assert_eq!(simulation.machines[0].challenges.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_node_cannot_turn_the_hub_on_an_address_that_it_does_not_have() {
    let mut simulation = relayed_pair().await;
    simulation.run(seconds(40)).await;
    let node = &simulation.machines[0];
    let (key, address) = (RelayKey::new(node.relay_secret.as_ref().unwrap()), node.member.address);
    simulation.clear_logs();
    for count in 1000..1100 {
        simulation.machines[HUB].receive_udp(stranger(), key.request(address, count));
        simulation.settle();
        simulation.machines[0].admissions[0].bind(count);
    }
    simulation.converse(seconds(5)).await;
    let there = simulation.udp_log.iter().filter(|send| send.to == stranger());
    let lengths = there.flat_map(|send| send.datagrams.iter().map(Vec::len));
    assert_eq!(Vec::from_iter(lengths), [key.request(address, 0).len()]);
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_connection_has_ended_neither_sends_nor_receives() {
    for is_revoked in [true, false] {
        let mut simulation = relayed_pair().await;
        if is_revoked {
            simulation.machines[0].hubs_outbox.close();
        } else {
            simulation.machines[0].admissions.clear();
        }
        assert!(!simulation.reaches(0, 1) && !simulation.reaches(1, 0));
        simulation.machines[HUB].assert_drops([("no_path", 1), ("unauthenticated", 1)]);
    }
}

#[tokio::test(start_paused = true)]
async fn two_nodes_may_send_by_different_hubs() {
    let mut simulation = fleet(&[Role::Node, Role::Node, Role::Hub, Role::Hub]);
    for (node, hub) in [(0, 2), (0, 3), (1, 3), (1, 2)] {
        simulation.attach(node, hub);
    }
    assert_eq!(simulation.converse(seconds(3)).await, Duration::ZERO);
    assert_eq!(udp_mtus(&simulation), [Some(1420); 2]);
}

#[tokio::test(start_paused = true)]
async fn packets_for_a_node_that_has_just_connected_again_go_by_its_connection() {
    let mut simulation = relayed_pair().await;
    simulation.machines[0].endpoint = stranger();
    simulation.attach(0, HUB);
    let [near, far, _] = &simulation.machines[..] else { unreachable!() };
    let packet = packets::udp(far.pod(), near.pod(), b"on its way");
    far.send(packet.clone());
    simulation.settle();

    let near = &mut simulation.machines[0];
    near.outbox = near.hubs_outbox.clone();
    for (source, datagram) in near.take_relay_frames() {
        near.receive_relayed(source, &datagram);
    }
    near.work();
    assert_eq!(near.take_delivered(), [packet]);
}
