//! Prints the Gbit/s at which one core encrypts full packets with boringtun, and then decrypts them.
#![allow(clippy::print_stdout)]

use std::time::{Duration, Instant};

use boringtun::noise::{Tunn, TunnResult};
use boringtun::x25519::{PublicKey, StaticSecret};

const PACKET: usize = 1420;
/// As many as one send of the tunnel holds.
const BATCH: usize = 45;
const ROUNDS: usize = 10_000;

fn datagram(result: TunnResult<'_>) -> Vec<u8> {
    match result {
        TunnResult::WriteToNetwork(datagram) => datagram.to_vec(),
        other => panic!("the handshake has failed: {other:?}"),
    }
}

fn connected_pair() -> [Tunn; 2] {
    let keys = [[1; 32], [2; 32]].map(StaticSecret::from);
    let [mut near, mut far] = [0, 1].map(|own| {
        Tunn::new(keys[own].clone(), PublicKey::from(&keys[1 - own]), None, None, 0, None)
    });
    let out = &mut [0; 2048];
    let initiation = datagram(near.format_handshake_initiation(out, true));
    let response = datagram(far.decapsulate(None, &initiation, out));
    let keepalive = datagram(near.decapsulate(None, &response, out));
    far.decapsulate(None, &keepalive, out);
    [near, far]
}

fn main() {
    let [mut near, mut far] = connected_pair();
    let mut packet = [0; PACKET];
    packet[0] = 0x45;
    packet[2..4].copy_from_slice(&(PACKET as u16).to_be_bytes());
    let mut datagrams = [[0; PACKET + 32]; BATCH];
    let mut out = [0; 2048];
    let mut taken = [Duration::ZERO; 2];
    for _ in 0..ROUNDS {
        let began = Instant::now();
        for datagram in &mut datagrams {
            near.encapsulate(&packet, datagram);
        }
        let encrypted = Instant::now();
        for datagram in &datagrams {
            let result = far.decapsulate(None, datagram, &mut out);
            assert!(matches!(result, TunnResult::WriteToTunnelV4(..)));
        }
        taken[0] += encrypted - began;
        taken[1] += encrypted.elapsed();
    }
    let gigabits = (8 * PACKET * BATCH * ROUNDS) as f64 / 1e9;
    println!("{} {}", gigabits / taken[0].as_secs_f64(), gigabits / taken[1].as_secs_f64());
}
