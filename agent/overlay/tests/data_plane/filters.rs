//! What a machine refuses from members of the overlay, from its own pods and from anybody else.

use mesh::map::Role;

use crate::network::{CONTROL_PLANE, Simulation};
use crate::packets::{self, ip, noise};
use crate::raw_peer::{ENDPOINT, RawPeer, Via};

const BOTH_PATHS: [Via; 2] = [Via::Udp, Via::Relay];

#[tokio::test(start_paused = true)]
async fn a_peer_may_send_only_from_its_own_addresses() {
    for via in BOTH_PATHS {
        let mut simulation = Simulation::pair();
        let mut peer = RawPeer::enrolled(&mut simulation, via);
        let pod = simulation.machines[0].pod();
        for own in ["10.127.0.9", "10.160.9.0", "10.160.9.255"] {
            assert!(peer.gets_through(&mut simulation, ip(own), pod), "{own} by {via:?}");
        }
        let foreign =
            ["10.127.0.1", "10.127.0.2", "10.160.2.5", "10.160.10.0", "192.0.2.1", "203.0.113.9"];
        for source in foreign {
            assert!(!peer.gets_through(&mut simulation, ip(source), pod), "{source} by {via:?}");
        }
        simulation.machines[0].assert_drops([("foreign_source", 6)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_forwards_neither_to_its_lan_nor_to_other_nodes() {
    for via in BOTH_PATHS {
        let mut simulation = Simulation::pair();
        simulation.machines[0].plane.set_local_networks(vec!["198.51.100.1/24".parse().unwrap()]);
        let mut peer = RawPeer::enrolled(&mut simulation, via);
        let source = peer.member.address;
        for own in ["10.127.0.1", "10.160.1.5"] {
            assert!(peer.gets_through(&mut simulation, source, ip(own)), "{own} by {via:?}");
        }
        for beyond in ["198.51.100.1", "198.51.100.254", "10.160.2.5", "192.0.2.1", "127.0.0.1"] {
            assert!(!peer.gets_through(&mut simulation, source, ip(beyond)), "{beyond} by {via:?}");
        }
        simulation.machines[0].assert_drops([("foreign_destination", 5)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hub_forwards_only_to_its_networks_and_keeps_its_own_addresses_closed() {
    let mut simulation = Simulation::new(&[Role::Hub, Role::Node]);
    let set_addresses = |simulation: &Simulation, addresses: &[&str]| {
        let addresses = addresses.iter().map(|address| address.parse().unwrap());
        simulation.machines[0].plane.set_local_networks(addresses.collect());
    };
    set_addresses(&simulation, &["192.0.2.10/24", "192.0.2.11/24"]);
    let mut peer = RawPeer::enrolled(&mut simulation, Via::Relay);
    let source = peer.member.address;
    assert!(!peer.gets_through(&mut simulation, ip("10.127.0.2"), CONTROL_PLANE));
    for (destination, is_open) in [
        ("192.0.2.1", true),
        ("192.0.2.12", true),
        // The hub's addresses: the one that is listed singly, another, and the broadcast address.
        ("192.0.2.11", true),
        ("192.0.2.10", false),
        ("192.0.2.255", false),
        ("203.0.113.80", false),
        ("10.127.0.2", false),
    ] {
        let got_through = peer.gets_through(&mut simulation, source, ip(destination));
        assert_eq!(got_through, is_open, "{destination}");
    }

    set_addresses(&simulation, &["192.0.2.12/24"]);
    assert!(!peer.gets_through(&mut simulation, source, ip("192.0.2.12")));
    assert!(peer.gets_through(&mut simulation, source, ip("192.0.2.10")));
    simulation.machines[0].assert_drops([("foreign_source", 1), ("foreign_destination", 5)]);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_leave_is_counted_and_holds_up_nothing_behind_it() {
    let mut simulation = Simulation::direct_pair().await;
    let [near, far] = &simulation.machines[..] else { unreachable!() };
    near.send(packets::udp(ip("10.160.7.5"), far.pod(), b"from another node's pod"));
    near.send(packets::udp(near.pod(), ip("10.160.3.5"), b"for nobody's pod"));
    near.send(packets::udp(near.pod(), CONTROL_PLANE, b"with no hub"));
    near.send([&[0x60][..], &[0; 47]].concat());
    assert!(simulation.reaches(0, 1));
    assert_eq!(simulation.udp_datagrams().count(), 1);
    simulation.machines[0].assert_drops([("foreign_source", 1), ("no_peer", 2)]);
}

#[tokio::test(start_paused = true)]
async fn a_replayed_or_altered_packet_is_not_delivered() {
    for via in BOTH_PATHS {
        let mut simulation = Simulation::pair();
        let mut peer = RawPeer::enrolled(&mut simulation, via);
        let packet = packets::udp(peer.member.address, simulation.machines[0].pod(), b"once");
        let datagram = peer.encrypt(&packet);
        let mut altered = datagram.clone();
        altered[40] ^= 1;
        assert!(peer.post(&mut simulation, &altered).is_empty());
        assert_eq!(peer.post(&mut simulation, &datagram), [packet]);
        assert!(peer.post(&mut simulation, &datagram).is_empty());
        simulation.machines[0].assert_drops([("unauthenticated", 2)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_is_not_in_the_map_gets_no_answer() {
    for via in BOTH_PATHS {
        let mut simulation = Simulation::pair();
        assert!(!RawPeer::new(&simulation, via).shake_hands(&mut simulation));
        simulation.machines[0].assert_drops([("unauthenticated", 1)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_relay_cannot_pass_one_peers_packets_off_as_anothers() {
    let mut simulation = Simulation::pair();
    assert!(simulation.reaches(1, 0));
    let mut peer = RawPeer::enrolled(&mut simulation, Via::Relay);
    let [target, other] = &mut simulation.machines[..] else { unreachable!() };
    let datagram = peer.encrypt(&packets::udp(other.pod(), target.pod(), b"as the other"));
    target.receive_relayed(other.member.address, &datagram);
    target.work();
    assert!(target.take_delivered().is_empty());
    target.assert_drops([("unauthenticated", 1)]);
}

/// Cut, overlong and forged WireGuard, STUN and probes, and noise with every first byte.
fn bad_datagrams(probe_sender: &[u8]) -> Vec<Vec<u8>> {
    let probe = [b"GRFT\x01", probe_sender].concat();
    let stun = [0, 1, 0xff, 0xfc, 0x21, 0x12, 0xa4, 0x42];
    let wireguard = [1, 2, 3, 4].map(|kind| vec![kind, 0, 0, 0]);
    let udp_relay = [1, 2, 3, 4].map(|kind| vec![b'R', kind]);
    let mut datagrams = Vec::new();
    for start in wireguard.into_iter().chain(udp_relay).chain([probe, stun.to_vec()]) {
        for length in (0..150).chain([1452, 1453, 2048, 65_000]) {
            let mut datagram = [start.clone(), noise(length as u64, length)].concat();
            datagram.truncate(length);
            datagrams.push(datagram);
        }
    }
    for first in 0..=255 {
        datagrams.push([vec![first], noise(first.into(), 5 * usize::from(first))].concat());
    }
    datagrams
}

#[tokio::test(start_paused = true)]
async fn every_bad_datagram_is_dropped_counted_and_left_unanswered() {
    for via in BOTH_PATHS {
        let mut simulation = Simulation::pair();
        let peer = RawPeer::enrolled(&mut simulation, via);
        simulation.clear_logs();
        let datagrams = bad_datagrams(&peer.member.key.0[..8]);
        for datagram in &datagrams {
            assert!(peer.post(&mut simulation, datagram).is_empty());
        }
        assert!(simulation.udp_log.is_empty() && simulation.relay_log.is_empty());
        let drops = simulation.machines[0].drops();
        assert_eq!(Vec::from_iter(drops.keys()), ["malformed", "unauthenticated"]);
        assert_eq!(drops.values().sum::<u64>(), datagrams.len() as u64);
        assert!(simulation.reaches(1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn every_bad_packet_inside_a_tunnel_is_dropped_and_counted() {
    let mut simulation = Simulation::pair();
    let mut peer = RawPeer::enrolled(&mut simulation, Via::Udp);
    let mut packets = bad_datagrams(&[0; 8]);
    // An empty one is a keepalive.
    packets.retain(|packet| (1..=1420).contains(&packet.len()));
    packets.push([&[0x60][..], &[0; 39]].concat());
    for packet in &packets {
        let datagram = peer.encrypt(packet);
        assert!(peer.post(&mut simulation, &datagram).is_empty());
    }
    assert_eq!(simulation.machines[0].drops().values().sum::<u64>(), packets.len() as u64);
    let [source, destination] = [peer.member.address, simulation.machines[0].pod()];
    assert!(peer.gets_through(&mut simulation, source, destination));
}

#[tokio::test(start_paused = true)]
async fn no_path_leads_through_the_overlay_itself() {
    let mut simulation = Simulation::pair();
    let inside = (simulation.machines[1].member.address, ENDPOINT.port()).into();
    simulation.machines[1].endpoint = inside;
    simulation.publish_map();
    assert!(simulation.converse(std::time::Duration::from_secs(3)).await.is_zero());
    assert!(simulation.udp_log.iter().all(|send| send.to != inside));
    assert!(simulation.direct_path(0, 1).is_none());
}
