//! IPv4 packets with right checksums.

use std::net::Ipv4Addr;

use mesh::packet::checksum;

pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

pub fn ip(text: &str) -> Ipv4Addr {
    text.parse().unwrap()
}

/// It has DF set.
fn ipv4(source: Ipv4Addr, destination: Ipv4Addr, protocol: u8, body: &[u8]) -> Vec<u8> {
    let [high, low] = (20 + body.len() as u16).to_be_bytes();
    let start = [0x45, 0, high, low, 0, 1, 0x40, 0, 64, protocol, 0, 0];
    let mut packet = [&start[..], &source.octets(), &destination.octets(), body].concat();
    let sum = checksum(&[&packet[..20]]);
    packet[10..12].copy_from_slice(&sum.to_be_bytes());
    packet
}

pub fn udp(source: Ipv4Addr, destination: Ipv4Addr, payload: &[u8]) -> Vec<u8> {
    let [high, low] = (8 + payload.len() as u16).to_be_bytes();
    ipv4(source, destination, 17, &[&[0, 7, 0, 7, high, low, 0, 0], payload].concat())
}

pub struct Tcp<'a> {
    pub sequence: u32,
    pub flags: u8,
    pub options: &'a [u8],
    pub payload: &'a [u8],
}

pub fn tcp(source: Ipv4Addr, destination: Ipv4Addr, tcp: Tcp<'_>) -> Vec<u8> {
    let offset = ((20 + tcp.options.len()) as u8 / 4) << 4;
    let rest = [0, 0, 0, 1, offset, tcp.flags, 0xff, 0xff, 0, 0, 0, 0];
    let mut body =
        [&[0, 7, 0, 7][..], &tcp.sequence.to_be_bytes(), &rest, tcp.options, tcp.payload].concat();
    let length = (body.len() as u16).to_be_bytes();
    let sum = checksum(&[&source.octets(), &destination.octets(), &[0, 6], &length, &body]);
    body[16..18].copy_from_slice(&sum.to_be_bytes());
    ipv4(source, destination, 6, &body)
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
