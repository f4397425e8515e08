//! Who waits under load, how congestion is signalled, and packets in flight at a change of path.

use std::time::Duration;

use mesh::features::Features;
use mesh::map::Role;
use mesh::packet::{self, Ecn};

use crate::network::{STEP, Simulation};
use crate::packets;

fn bulk(simulation: &Simulation, ecn: Ecn) -> Vec<u8> {
    let [near, far, ..] = &simulation.machines[..] else { unreachable!() };
    let mut packet = packets::udp(near.pod(), far.pod(), &[0; 1300]);
    packet[1] = ecn as u8;
    packet::finish_header(&mut packet, 20);
    packet
}

fn flood(simulation: &Simulation, packets: usize, ecn: Ecn) {
    (0..packets).for_each(|_| simulation.machines[0].send(bulk(simulation, ecn)));
}

/// Has the first machine read all that it was sent, and send nothing.
fn read_ahead(simulation: &mut Simulation) {
    let near = &mut simulation.machines[0];
    while near.devices.with(|queues| !queues.tun_reads.is_empty()) {
        near.worker.on_tun_readable();
    }
}

/// Sends small packets of three flows, since one may share its queue with the bulk by chance. Gives
/// the first one's place among all that then arrive, and their number.
fn place_of_query(simulation: &mut Simulation) -> (usize, usize) {
    let [near, far] = &simulation.machines[..] else { unreachable!() };
    for port in 1..=3 {
        let mut query = packets::udp(near.pod(), far.pod(), b"query");
        query[20] = port;
        near.send(query);
    }
    simulation.settle();
    let delivered = simulation.machines[1].take_delivered();
    (delivered.iter().position(|packet| packet.ends_with(b"query")).unwrap(), delivered.len())
}

async fn relayed_pair() -> Simulation {
    let mut simulation = Simulation { udp_works: false, ..Simulation::pair() };
    simulation.converse(Duration::from_secs(1)).await;
    simulation
}

#[tokio::test(start_paused = true)]
async fn a_query_passes_the_bulk_that_waits_for_the_cpu() {
    let mut simulation = Simulation::direct_pair().await;
    flood(&simulation, 1000, Ecn::NotEct);
    read_ahead(&mut simulation);
    let (place, all) = place_of_query(&mut simulation);
    assert!(place <= 1 && all == 1003, "{place} of {all}");
}

#[tokio::test(start_paused = true)]
async fn a_query_passes_the_bulk_that_waits_for_a_slow_relay() {
    let mut simulation = relayed_pair().await;
    flood(&simulation, 1000, Ecn::NotEct);
    simulation.machines[0].work();
    let (place, all) = place_of_query(&mut simulation);
    assert!(place <= 16 && all == 1003, "{place} of {all}");
    simulation.machines[0].assert_drops([]);
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_is_not_read_costs_a_bounded_queue_and_the_excess_is_counted() {
    let mut simulation = relayed_pair().await;
    flood(&simulation, 5000, Ecn::NotEct);
    simulation.machines[0].work();
    let (place, all) = place_of_query(&mut simulation);
    assert!(place <= 16 && (2500..3000).contains(&all), "{place} of {all}");
    simulation.machines[0].assert_drops([("queue_full", 5003 - all as u64)]);
}

#[tokio::test(start_paused = true)]
async fn packets_that_have_waited_seconds_for_the_relay_are_dropped() {
    let mut simulation = relayed_pair().await;
    flood(&simulation, 1000, Ecn::NotEct);
    simulation.machines[0].work();
    tokio::time::advance(Duration::from_secs(3)).await;
    flood(&simulation, 1, Ecn::NotEct);
    simulation.machines[0].work();
    let (_, all) = place_of_query(&mut simulation);
    assert!(all < 100, "{all}");
    simulation.machines[0].assert_drops([("queue_full", 1004 - all as u64)]);
}

#[tokio::test(start_paused = true)]
async fn a_standing_queue_marks_the_packets_that_allow_it_and_drops_others() {
    for ecn in [Ecn::Ect0, Ecn::NotEct] {
        let mut simulation = Simulation::direct_pair().await;
        flood(&simulation, 1000, ecn);
        read_ahead(&mut simulation);
        for _ in 0..4 {
            tokio::time::advance(STEP).await;
            simulation.machines[0].worker.send();
        }
        simulation.settle();
        let delivered = simulation.machines[1].take_delivered();
        let marked = delivered.iter().filter(|&packet| *packet == bulk(&simulation, Ecn::Ce));
        let outcome = (marked.count(), 1000 - delivered.len());
        assert_eq!(outcome, if ecn == Ecn::Ect0 { (3, 0) } else { (0, 3) });
    }
}

#[tokio::test(start_paused = true)]
async fn a_routers_mark_reaches_the_inner_packet_directly_and_by_the_udp_relay() {
    for direct_works in [true, false] {
        let roles = [Role::Node, Role::Node, Role::Hub];
        let mut simulation = Simulation { direct_works, ..Simulation::new(&roles) };
        (0..2).for_each(|node| simulation.attach(node, 2));
        simulation.converse(Duration::from_secs(3)).await;
        let all = [Ecn::Ect0, Ecn::NotEct, Ecn::Ect1, Ecn::Ce];
        for (is_congested, expected) in
            [(false, all), (true, [Ecn::Ce, Ecn::NotEct, Ecn::Ce, Ecn::Ce])]
        {
            simulation.is_congested = is_congested;
            all.into_iter().for_each(|ecn| flood(&simulation, 1, ecn));
            simulation.clear_logs();
            simulation.settle();
            let expected = expected.map(|ecn| bulk(&simulation, ecn));
            assert!(simulation.machines[1].take_delivered() == expected);
            let far = simulation.machines[1].endpoint;
            let last_hop = simulation.udp_log.iter().filter(|send| send.to == far);
            assert_eq!(last_hop.map(|send| send.ecn == Ecn::NotEct).filter(|&it| it).count(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_would_ignore_a_mark_is_sent_nothing_that_invites_one() {
    let mut simulation = Simulation::direct_pair().await;
    simulation.features = Features::default();
    simulation.publish_map();
    flood(&simulation, 1, Ecn::Ect0);
    simulation.settle();
    assert_eq!(Vec::from_iter(simulation.udp_log.iter().map(|send| send.ecn)), [Ecn::NotEct]);
}

/// 100 packets are on their way by relay when a direct path appears, and 2,000 follow.
async fn switch_with_packets_in_flight() -> Simulation {
    let mut simulation = relayed_pair().await;
    simulation.slow_relay = Some(Vec::new());
    flood(&simulation, 100, Ecn::NotEct);
    simulation.settle();
    simulation.udp_works = true;
    simulation.machines[0].plane.probe(simulation.machines[1].member.address);
    simulation.run(STEP).await;
    assert!(simulation.direct_path(0, 1).is_some());
    flood(&simulation, 2000, Ecn::NotEct);
    simulation.settle();
    assert_eq!(simulation.machines[1].take_delivered().len(), 512, "the new path starts at once");
    simulation
}

#[tokio::test(start_paused = true)]
async fn packets_on_the_old_path_are_not_lost_to_the_replay_window() {
    let mut simulation = switch_with_packets_in_flight().await;
    simulation.drain_slow_relay();
    assert_eq!(simulation.machines[1].take_delivered().len(), 2100 - 512);
    simulation.machines[1].assert_drops([]);
}

#[tokio::test(start_paused = true)]
async fn an_old_path_that_has_died_is_waited_for_only_a_second() {
    let mut simulation = switch_with_packets_in_flight().await;
    simulation.run(Duration::from_millis(900)).await;
    assert_eq!(simulation.machines[1].take_delivered().len(), 2000 - 512);
}

/// The first machine has left its uplink and its hub, and has a packet to send.
async fn pair_after_a_move() -> Simulation {
    let mut simulation = Simulation::direct_pair().await;
    simulation.udp_works = false;
    simulation.relay_works = false;
    simulation.machines[0].plane.on_new_public_address();
    simulation.publish_map();
    flood(&simulation, 1, Ecn::NotEct);
    simulation
}

#[tokio::test(start_paused = true)]
async fn packets_wait_for_a_second_while_a_node_that_has_moved_connects_again() {
    for (steps, delivered) in [(9, 1), (11, 0)] {
        let mut simulation = pair_after_a_move().await;
        simulation.run(steps * STEP).await;
        simulation.relay_works = true;
        simulation.publish_map();
        simulation.run(STEP).await;
        assert_eq!(simulation.machines[1].take_delivered().len(), delivered);
    }
}
