//! Handshakes, the direct and the relayed path, and the path's MTU.

use std::net::SocketAddr;
use std::time::Duration;

use mesh::map::Role;
use mesh::path::Time;
use mesh::stun;

use crate::network::{CONTROL_PLANE, Simulation, is_wireguard_data};
use crate::packets::{self, SYN, Tcp, noise};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[tokio::test(start_paused = true)]
async fn a_tunnel_is_made_by_its_first_packets_which_arrive_in_order() {
    for udp_works in [true, false] {
        let mut simulation = Simulation { udp_works, ..Simulation::pair() };
        simulation.run(seconds(5)).await;
        assert!(simulation.udp_log.is_empty() && simulation.relay_log.is_empty());

        let [near, far] = &simulation.machines[..] else { unreachable!() };
        assert!(!near.plane.is_active());
        let sent = Vec::from_iter((0..5).map(|n| packets::udp(near.pod(), far.pod(), &[n])));
        sent.iter().for_each(|packet| near.send(packet.clone()));
        simulation.settle();
        assert_eq!(simulation.machines[1].take_delivered(), sent);
        assert_eq!(simulation.handshakes(), 1);
        assert!(simulation.machines[0].plane.is_active());
    }
}

#[tokio::test(start_paused = true)]
async fn data_takes_only_the_best_path_and_is_never_in_the_clear() {
    for udp_works in [true, false] {
        let mut simulation = Simulation { udp_works, ..Simulation::pair() };
        simulation.converse(seconds(1)).await;
        assert_eq!(simulation.is_direct(), udp_works);
        simulation.clear_logs();

        let marker = noise(1, 16);
        let [near, far] = &simulation.machines[..] else { unreachable!() };
        let packet = packets::udp(near.pod(), far.pod(), &marker.repeat(80));
        near.send(packet.clone());
        simulation.settle();
        assert_eq!(simulation.machines[1].take_delivered(), [packet]);

        let direct = simulation.udp_datagrams().any(|datagram| is_wireguard_data(datagram));
        let relayed = simulation.relayed_datagrams().any(|datagram| is_wireguard_data(datagram));
        assert_eq!([direct, relayed], [udp_works, !udp_works]);
        for datagram in simulation.udp_datagrams().chain(simulation.relayed_datagrams()) {
            assert!(!datagram.windows(marker.len()).any(|window| window == marker));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_direct_path_falls_back_to_the_relay_and_is_taken_again() {
    let mut simulation = Simulation::direct_pair().await;
    simulation.udp_works = false;
    let outage = simulation.converse(seconds(10)).await;
    assert!(outage > Duration::ZERO && outage <= seconds(2), "{outage:?}");
    assert!(simulation.direct_path(0, 1).is_none());
    let far = simulation.machines[1].member.address;
    assert!(
        simulation.machines[0].plane.path_status(far, Time::ZERO).unwrap().relay_latency.is_some()
    );

    simulation.udp_works = true;
    assert_eq!(simulation.converse(seconds(5)).await, Duration::ZERO);
    assert!(simulation.is_direct());
    assert_eq!(simulation.handshakes(), 0, "the session outlasts both switches");
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_moves_is_found_at_its_new_address() {
    let mut simulation = Simulation::direct_pair().await;
    let moved: SocketAddr = "[2001:db8::7]:41700".parse().unwrap();
    simulation.machines[1].endpoint = moved;
    simulation.publish_map();
    assert!(simulation.converse(seconds(6)).await <= seconds(2));
    assert_eq!(simulation.direct_path(0, 1).unwrap().endpoint.address, moved);
}

#[tokio::test(start_paused = true)]
async fn a_direct_path_needs_no_relay() {
    let mut simulation = Simulation { relay_works: false, ..Simulation::pair() };
    simulation.publish_map();
    assert!(simulation.converse(seconds(3)).await <= seconds(1));
    assert!(simulation.is_direct() && simulation.relay_log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_packet_with_no_path_is_counted_and_goes_once_a_relay_appears() {
    let mut simulation = Simulation { udp_works: false, relay_works: false, ..Simulation::pair() };
    simulation.publish_map();
    assert!(!simulation.reaches(0, 1));
    simulation.machines[0].assert_drops([("no_path", 1)]);

    simulation.relay_works = true;
    simulation.publish_map();
    simulation.run(Duration::from_millis(100)).await;
    assert_eq!(simulation.machines[1].take_delivered().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_the_kernel_refuses_is_counted_and_a_probe_is_not() {
    let mut simulation = Simulation::direct_pair().await;
    simulation.machines[0].devices.with(|queues| queues.sends_fail = true);
    assert!(!simulation.reaches(0, 1));
    simulation.machines[0].plane.probe(simulation.machines[1].member.address);
    simulation.machines[0].plane.tick();
    simulation.machines[0].assert_drops([("no_path", 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_path_is_a_lan_once_this_machine_has_an_address_on_that_network() {
    let mut simulation = Simulation::direct_pair().await;
    assert!(!simulation.direct_path(0, 1).unwrap().endpoint.lan);
    simulation.machines[0].plane.set_local_networks(vec!["198.51.100.1/24".parse().unwrap()]);
    assert_eq!(simulation.converse(seconds(1)).await, Duration::ZERO);
    assert!(simulation.direct_path(0, 1).unwrap().endpoint.lan);
}

#[tokio::test(start_paused = true)]
async fn a_narrow_link_loses_no_packet_and_tells_the_sender() {
    // What a link of 1,400 bytes carries over IPv4.
    let mut simulation = Simulation { max_datagram: 1372, ..Simulation::pair() };
    simulation.converse(seconds(1)).await;
    assert_eq!(simulation.direct_path(0, 1).unwrap().mtu, 1340);
    simulation.clear_logs();

    let [source, destination] = [0, 1].map(|at| simulation.machines[at].pod());
    for size in (1200..=1420).step_by(4) {
        let packet = packets::udp(source, destination, &noise(1, size - 28));
        simulation.machines[0].send(packet.clone());
        simulation.settle();
        let pieces = simulation.machines[1].take_delivered();
        let joined = Vec::from_iter(pieces.iter().flat_map(|piece| piece[20..].to_vec()));
        assert_eq!(joined, packet[20..], "{size}");

        let errors = simulation.machines[0].take_delivered();
        assert_eq!(errors.len(), usize::from(size > 1340), "{size}");
        for icmp in errors {
            assert_eq!(mesh::packet::addresses(&icmp), Some((destination, source)));
            assert_eq!(icmp[20..22], [3, 4]);
            assert_eq!(icmp[26..28], 1340u16.to_be_bytes());
        }
    }
    assert!(simulation.relay_log.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_link_that_narrows_is_measured_again_and_a_syn_is_clamped_to_it() {
    let mut simulation = Simulation::direct_pair().await;
    let [source, destination] = [0, 1].map(|at| simulation.machines[at].pod());
    for (max_datagram, mtu) in [(1500, 1420), (1372, 1340), (1500, 1420)] {
        simulation.max_datagram = max_datagram;
        assert_eq!(simulation.converse(seconds(16)).await, Duration::ZERO);
        assert_eq!(simulation.direct_path(0, 1).unwrap().mtu, mtu);

        let syn = |mss: u16| {
            let options = &[[2, 4], mss.to_be_bytes()].concat();
            packets::tcp(
                source,
                destination,
                Tcp { sequence: 0, flags: SYN, options, payload: &[] },
            )
        };
        simulation.machines[0].send(syn(1460));
        simulation.settle();
        assert_eq!(simulation.machines[1].take_delivered(), [syn(mtu - 40)]);
    }
}

#[tokio::test(start_paused = true)]
async fn both_directions_behind_the_gateway_use_one_hub() {
    let mut simulation = Simulation::new(&[Role::Node, Role::Hub, Role::Hub]);
    let pod = simulation.machines[0].pod();
    let hub_in_use = |simulation: &mut Simulation| {
        simulation.machines[0].send(packets::udp(pod, CONTROL_PLANE, b"request"));
        simulation.settle();
        let reached = (1..3).filter(|&hub| !simulation.machines[hub].take_delivered().is_empty());
        Vec::from_iter(reached)
    };
    for hub in [1, 2, 1] {
        simulation.machines[hub].send(packets::udp(CONTROL_PLANE, pod, b"call"));
        simulation.settle();
        assert_eq!(hub_in_use(&mut simulation), [hub]);
    }
    simulation.machines[0].plane.set_gateway(simulation.machines[2].member.address);
    assert_eq!(hub_in_use(&mut simulation), [2]);

    let mut map = simulation.map_for(0);
    map[2].relay = None;
    simulation.machines[0].plane.set_peers(map);
    assert_eq!(hub_in_use(&mut simulation), [1], "the hub that is still connected");
}

#[tokio::test(start_paused = true)]
async fn an_idle_pair_falls_silent_and_wakes_again() {
    let mut simulation = Simulation::direct_pair().await;
    simulation.run(seconds(31)).await;
    assert!(!simulation.machines[0].plane.is_active());
    simulation.clear_logs();
    simulation.run(seconds(280)).await;
    // WireGuard's own timers follow the real clock, and may send a keepalive.
    let sent = simulation.udp_datagrams().chain(simulation.relayed_datagrams());
    assert_eq!(sent.filter_map(|datagram| mesh::probe::claimed_sender(datagram)).count(), 0);

    assert!(simulation.reaches(0, 1));
    assert_eq!(simulation.handshakes(), 1, "the old tunnel was dropped");
}

#[tokio::test(start_paused = true)]
async fn a_hub_answers_stun_on_the_tunnels_port() {
    let mut simulation = Simulation::new(&[Role::Hub]);
    let client: SocketAddr = "203.0.113.5:50000".parse().unwrap();
    simulation.machines[0].receive_udp(client, stun::request([3; 12]));
    simulation.settle();
    let [send] = &simulation.udp_log[..] else { panic!("not one answer") };
    assert_eq!(send.to, client);
    assert_eq!(stun::read_answer(&send.datagrams[0]), Some(([3; 12], client)));
}
