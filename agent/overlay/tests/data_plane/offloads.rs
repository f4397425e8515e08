//! Splitting what is sent (GSO), and merging what arrives (GRO).

use mesh::map::Role;

use crate::network::{Machine, Simulation};
use crate::packets::{self, ACK, Tcp, noise};

const MSS: usize = 1380;

/// Sends a TCP stream from the first machine to the second, in reads of `read_size` bytes.
fn send_stream(simulation: &mut Simulation, stream: &[u8], read_size: usize) {
    let [near, far, ..] = &simulation.machines[..] else { unreachable!() };
    for (number, payload) in stream.chunks(read_size).enumerate() {
        let sequence = (number * read_size) as u32;
        let tcp = Tcp { sequence, flags: ACK, options: &[], payload };
        let packet = packets::tcp(near.pod(), far.pod(), tcp);
        let mss = if payload.len() > MSS { Some(MSS as u16) } else { None };
        near.devices.with(|queues| queues.tun_reads.push_back((packet, mss)));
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
        assert_eq!(batches, [45, 45, 45, 45, 45, 10], "reads of {read_size}");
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
