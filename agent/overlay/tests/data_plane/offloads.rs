//! Splitting what is sent (GSO), and merging what arrives (GRO).

use mesh::features::Features;
use mesh::map::Role;
use tun_rs::{VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_UDP_L4, VirtioNetHdr, gso_split};

use crate::network::{Machine, Simulation};
use crate::packets::{self, ACK, Tcp, noise};
use crate::raw_peer::{RawPeer, Via};

const MSS: usize = 1380;

fn to_be_split(packet: &[u8], size: usize) -> VirtioNetHdr {
    let (gso_type, hdr_len, csum_offset) = match packet[9] {
        6 => (VIRTIO_NET_HDR_GSO_TCPV4, 20 + u16::from(packet[32] >> 4) * 4, 16),
        _ => (VIRTIO_NET_HDR_GSO_UDP_L4, 28, 6),
    };
    VirtioNetHdr { flags: 1, gso_type, hdr_len, gso_size: size as u16, csum_start: 20, csum_offset }
}

/// What another implementation makes of packets with their virtio headers.
fn segments(packets: Vec<(VirtioNetHdr, Vec<u8>)>) -> Vec<Vec<u8>> {
    let split = |(offloads, mut packet): (VirtioNetHdr, Vec<u8>)| {
        if offloads.gso_size == 0 {
            return vec![packet];
        }
        let (mut out, mut sizes) = (vec![vec![0; 2048]; 64], vec![0; 64]);
        let count = gso_split(&mut packet, offloads, &mut out, &mut sizes, 0, false).unwrap();
        (0..count).map(|at| out[at][..sizes[at]].to_vec()).collect()
    };
    packets.into_iter().flat_map(split).collect()
}

/// Sends a TCP stream from the first machine to the second, in reads of `read_size` bytes.
fn send_stream(simulation: &mut Simulation, stream: &[u8], read_size: usize) {
    let [near, far, ..] = &simulation.machines[..] else { unreachable!() };
    for (number, payload) in stream.chunks(read_size).enumerate() {
        let sequence = (number * read_size) as u32;
        let tcp = Tcp { sequence, flags: ACK, options: &[], payload };
        let packet = packets::tcp(near.pod(), far.pod(), tcp);
        if payload.len() > MSS {
            near.send_offloaded(to_be_split(&packet, MSS), packet);
        } else {
            near.send(packet);
        }
    }
    simulation.settle();
}

/// Gives the packets that the second machine delivers, which must hold the stream in order.
fn assert_received(simulation: &Simulation, stream: &[u8]) -> Vec<Vec<u8>> {
    let delivered = simulation.machines[1].take_delivered();
    let mut received = Vec::new();
    for packet in &delivered {
        assert_eq!(packet[24..28], (received.len() as u32).to_be_bytes());
        received.extend_from_slice(&packet[40..]);
    }
    assert!(received == stream, "{} of {} bytes, or altered", received.len(), stream.len());
    delivered
}

#[tokio::test(start_paused = true)]
async fn a_stream_leaves_in_full_batches_and_is_merged_again() {
    // The largest reads, small ones that must share a send, and single packets.
    for read_size in [47 * MSS, 3 * MSS, MSS] {
        let mut simulation = Simulation::direct_pair().await;
        let stream = noise(1, 235 * MSS - 100);
        send_stream(&mut simulation, &stream, read_size);
        let batches = Vec::from_iter(simulation.udp_log.iter().map(|send| send.datagrams.len()));
        // Each of the two turns ends with one that is not full.
        let full = batches.iter().filter(|&&datagrams| datagrams == 45).count();
        assert!(full >= 4 && batches.len() <= full + 2, "reads of {read_size}: {batches:?}");
        let delivered = assert_received(&simulation, &stream);
        assert!(delivered.len() <= 6, "{} packets", delivered.len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_relayed_stream_is_framed_by_the_packet_and_merged_again() {
    let mut simulation = Simulation { udp_works: false, ..Simulation::pair() };
    assert!(simulation.reaches(0, 1));
    simulation.clear_logs();
    let stream = noise(2, 94 * MSS);
    send_stream(&mut simulation, &stream, 47 * MSS);
    assert_eq!(simulation.relay_log.len(), 94);
    assert_eq!(assert_received(&simulation, &stream).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn without_offloads_a_stream_goes_one_packet_at_a_time() {
    let mut simulation = Simulation::direct_pair().await;
    for machine in &simulation.machines {
        machine.devices.with(|queues| queues.without_offloads = true);
    }
    let stream = noise(3, 600 * MSS);
    send_stream(&mut simulation, &stream, 47 * MSS);
    assert_eq!(simulation.udp_log.len(), 600);
    assert_eq!(assert_received(&simulation, &stream).len(), 600);
}

#[tokio::test(start_paused = true)]
async fn packets_of_mixed_sizes_for_several_peers_all_arrive_in_order() {
    let mut simulation = Simulation::direct_pair().await;
    simulation.machines.push(Machine::new(3, Role::Node));
    simulation.publish_map();
    assert!(simulation.reaches(0, 2));

    let mut random = fastrand::Rng::with_seed(4);
    let mut expected = [Vec::new(), Vec::new(), Vec::new()];
    for seed in 0..300 {
        let to = random.usize(1..3);
        let size = random.choice([0, 1, 700, 1391, 1392]).unwrap();
        for _ in 0..random.usize(1..6) {
            let [source, destination] = [0, to].map(|at| simulation.machines[at].pod());
            let packet = packets::udp(source, destination, &noise(seed, size));
            simulation.machines[0].send(packet.clone());
            expected[to].push(packet);
        }
    }
    simulation.settle();
    for (machine, expected) in simulation.machines.iter().zip(expected) {
        assert!(machine.take_delivered() == expected, "at {}", machine.member.name);
    }
}

#[tokio::test(start_paused = true)]
async fn splitting_and_merging_agree_with_another_implementation() {
    let mut random = fastrand::Rng::with_seed(5);
    for without_offloads in [true, false] {
        let mut simulation = Simulation::direct_pair().await;
        simulation.machines[1].devices.with(|queues| queues.without_offloads = without_offloads);
        let [source, destination] = [0, 1].map(|at| simulation.machines[at].pod());
        let mut merged = 0;
        for seed in 0..200 {
            let size = random.choice([9, 51, 536, 1360]).unwrap();
            let payload = &noise(seed, random.usize(size + 1..size * 45));
            let packet = if random.bool() {
                packets::udp(source, destination, payload)
            } else {
                let flags = random.choice([ACK, ACK | 0x08, ACK | 0x09, ACK | 0x40]).unwrap();
                let options = &[1; 20][..4 * random.usize(..6)];
                let tcp = Tcp { sequence: u32::MAX - 2000, flags, options, payload };
                packets::tcp(source, destination, tcp)
            };
            let offloads = to_be_split(&packet, size);
            simulation.machines[0].send_offloaded(offloads, packet.clone());
            simulation.settle();
            let delivered = simulation.machines[1].take_offloaded();
            merged += delivered.iter().filter(|(offloads, _)| offloads.gso_size > 0).count();
            assert!(segments(delivered) == segments(vec![(offloads, packet)]), "seed {seed}");
        }
        assert!(if without_offloads { merged == 0 } else { merged > 150 }, "{merged}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_differs_in_any_header_field_is_not_merged() {
    let mut simulation = Simulation::new(&[Role::Node]);
    let mut peer = RawPeer::enrolled(&mut simulation, Via::Udp);
    let (source, destination) = (peer.member.address, simulation.machines[0].pod());
    // The payload is shorter than the headers, which therefore overlap in the buffer.
    let segment = |sequence| {
        let tcp =
            Tcp { sequence, flags: ACK, options: &[1; 12], payload: &noise(sequence.into(), 30) };
        packets::tcp(source, destination, tcp)
    };
    let fields = [1, 8, 19, 21, 23, 27, 31, 33, 35, 39, 51];
    for changed in fields.map(Some).into_iter().chain([None]) {
        let mut sent = vec![segment(0), segment(30)];
        changed.inspect(|&at| sent[1][at] ^= 1);
        let machine = &simulation.machines[0];
        machine.receive_udp(crate::raw_peer::ENDPOINT, peer.encrypt(&sent[0]));
        let mut forged = peer.encrypt(&segment(7));
        forged[40] ^= 1;
        machine.receive_udp(crate::raw_peer::ENDPOINT, forged);
        let last = peer.encrypt(&sent[1]);
        let delivered = peer.post(&mut simulation, &last);
        match changed {
            Some(at) => assert_eq!(delivered, sent, "byte {at}"),
            None => assert_eq!(delivered[0][52..], [&sent[0][52..], &sent[1][52..]].concat()),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_segment_is_dropped_by_the_sender_or_else_by_the_receiver() {
    let damaged = |source, destination| {
        let tcp = Tcp { sequence: 0, flags: ACK, options: &[], payload: b"intact" };
        let mut packet = packets::tcp(source, destination, tcp);
        packet[40] ^= 1;
        packet
    };
    let mut simulation = Simulation::direct_pair().await;
    let [near, far] = &simulation.machines[..] else { unreachable!() };
    near.send(damaged(near.pod(), far.pod()));
    simulation.settle();
    assert!(simulation.machines[1].take_delivered().is_empty());
    simulation.machines[0].assert_drops([("malformed", 1)]);

    let mut simulation =
        Simulation { features: Features::default(), ..Simulation::new(&[Role::Node]) };
    let mut careless = RawPeer::enrolled(&mut simulation, Via::Udp);
    let datagram =
        careless.encrypt(&damaged(careless.member.address, simulation.machines[0].pod()));
    assert!(careless.post(&mut simulation, &datagram).is_empty());
    simulation.machines[0].assert_drops([("malformed", 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_read_that_asks_for_thousands_of_tiny_segments_is_dropped() {
    let mut simulation = Simulation::direct_pair().await;
    let [near, far] = &simulation.machines[..] else { unreachable!() };
    let packet = packets::udp(near.pod(), far.pod(), &[0; 60_000]);
    near.send_offloaded(to_be_split(&packet, 1), packet);
    simulation.settle();
    assert!(simulation.machines[1].take_delivered().is_empty());
    simulation.machines[0].assert_drops([("malformed", 1)]);
}
