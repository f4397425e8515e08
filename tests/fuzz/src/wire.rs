//! What arrives over the overlay's sockets.

use std::net::{Ipv4Addr, SocketAddr};

use mesh::follower::Follower;
use mesh::frame::Frame;
use mesh::probe::{self, ProbeKey, ProbeKind};
use mesh::relay::{Datagram, RelayKey};
use mesh::{packet, stun};

use crate::{Parser, texts};

/// A connection to a hub, whose messages a node takes into its map.
pub const FRAMES: Parser = Parser { name: "frames", seeds: frame_seeds, check: frames };
/// Probes, STUN and the UDP relay.
pub const DATAGRAMS: Parser = Parser { name: "datagrams", seeds: datagram_seeds, check: datagram };
pub const PACKETS: Parser = Parser { name: "packets", seeds: packet_seeds, check: ip_packet };

const NODE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 7);
const SOURCE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(NODE), 1);
const SECRET: [u8; 32] = [7; 32];
const MTU: u16 = 1200;

fn encoded(frame: &Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

/// Few changes would get past a frame's length, so each line is also tried as a message.
fn frame_seeds() -> Vec<Vec<u8>> {
    let fixtures =
        ["1/messages.json", "2/map-messages.json", "2/relay-messages.json", "2/hub-messages.json"];
    let mut seeds = fixtures.map(|name| texts(name).join(&b'\n')).to_vec();
    seeds.push(encoded(&Frame::Packet { peer: NODE, payload: &[4; 32] }));
    seeds
}

fn frames(bytes: &[u8]) -> bool {
    let mut follower = Follower::default();
    let mut has_message = false;
    for message in bytes.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice) {
        follower.receive(message, |_| None);
        follower.take_requests(Default::default());
        has_message = true;
    }
    let Ok(Some((frame, length))) = Frame::decode(bytes) else { return has_message };
    assert!(length <= bytes.len());
    let again = encoded(&frame);
    assert!(again.is_empty() || Frame::decode(&again) == Ok(Some((frame, again.len()))));
    true
}

fn relay_datagrams() -> [Vec<u8>; 2] {
    let key = RelayKey::new(&SECRET.into());
    [key.request(NODE, 1).to_vec(), key.challenge(NODE, 1, 2).to_vec()]
}

fn datagram_seeds() -> Vec<Vec<u8>> {
    let request = stun::request([5; 12]);
    let call = ProbeKey::new(&SECRET).encode(ProbeKind::Call, [1; 8], 1, 0);
    [&[stun::answer(&request, SOURCE).unwrap(), request, call][..], &relay_datagrams()].concat()
}

/// Only what was made with a key passes for such.
fn datagram(bytes: &[u8]) -> bool {
    let probe = ProbeKey::new(&SECRET).decode(bytes);
    assert!(probe.is_none_or(|decoded| decoded == (ProbeKind::Call, 1)));
    let is_genuine = relay_datagrams().iter().any(|genuine| genuine == bytes);
    assert_eq!(RelayKey::new(&SECRET.into()).verifies(bytes), is_genuine);
    let accepted = [
        probe::claimed_sender(bytes).is_some(),
        stun::is_stun(bytes),
        stun::read_answer(bytes).is_some(),
        stun::answer(bytes, SOURCE).is_some(),
        Datagram::parse(bytes).and_then(|datagram| datagram.numbers()).is_some(),
    ];
    accepted.contains(&true)
}

/// TCP SYNs that offer a segment size.
fn packet_seeds() -> Vec<Vec<u8>> {
    let syn = |length: u16| {
        let mut packet = vec![0x45, 2, 0, 0, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
        packet.extend([0, 80, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x70, 0x02, 1, 0, 0, 0, 0, 0]);
        packet.extend([1, 2, 4, 0x05, 0xb4, 1, 1, 1]);
        packet.resize(length.into(), 0);
        packet::set_word(&mut packet, 2, length);
        packet
    };
    vec![syn(48), syn(1420)]
}

fn ip_packet(bytes: &[u8]) -> bool {
    let mut bytes = bytes.to_vec();
    if packet::addresses(&bytes).is_some() {
        packet::flow(&bytes);
        packet::mark_congestion(&mut bytes);
    }
    packet::clamp_mss(&mut bytes, MTU);
    assert!(packet::fragmentation_needed(&bytes, MTU).is_none_or(|icmp| icmp.len() <= 576));
    let fragments = packet::fragments(&bytes, MTU, 1);
    assert!(fragments.iter().all(|fragment| fragment.len() <= MTU.into()));
    !fragments.is_empty()
}
