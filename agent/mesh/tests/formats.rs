//! The wire formats, with good input and with damaged input.
#![allow(clippy::unwrap_used)]

use std::net::{Ipv4Addr, SocketAddr};

use nodegraft_mesh::follower::Follower;
use nodegraft_mesh::frame::{Frame, MAX_BODY, Malformed, Message};
use nodegraft_mesh::packet::{self, checksum};
use nodegraft_mesh::probe::{self, ProbeKey, ProbeKind};
use nodegraft_mesh::stun;
use proptest::prelude::*;

fn encoded(frame: &Frame<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

fn message(json: &str) -> Vec<u8> {
    [&[1, 0, (json.len() >> 8) as u8, json.len() as u8], json.as_bytes()].concat()
}

/// A TCP SYN that offers a segment size of 1,460 after one byte of padding, with DF set.
fn syn(payload: usize) -> Vec<u8> {
    let mut packet = vec![0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    packet.extend([0, 80, 0, 80, 0, 0, 0, 1, 0, 0, 0, 0, 0x70, 0x02, 1, 0, 0, 0, 0, 0]);
    packet.extend([1, 2, 4, 0x05, 0xb4, 1, 1, 1]);
    packet.extend((0..payload).map(|n| n as u8));
    let length = (packet.len() as u16).to_be_bytes();
    packet[2..4].copy_from_slice(&length);
    packet
}

#[test]
fn version_1_frames_have_these_bytes() {
    let hello = Frame::from(Message::Hello { version: 1 });
    assert_eq!(encoded(&hello), message(r#"{"type":"hello","version":1}"#));
    let packet = Frame::Packet { peer: Ipv4Addr::new(10, 0, 0, 7), payload: b"hi" };
    let bytes = encoded(&packet);
    assert_eq!(bytes, [2, 0, 0, 6, 10, 0, 0, 7, b'h', b'i']);
    assert_eq!(Frame::decode(&bytes), Ok(Some((packet, bytes.len()))));
    assert!((0..bytes.len()).all(|length| Frame::decode(&bytes[..length]) == Ok(None)));
    assert_eq!([Frame::Ping, Frame::Pong].each_ref().map(encoded), [[3, 0, 0, 0], [4, 0, 0, 0]]);
}

#[test]
fn version_1_probes_have_these_bytes() {
    let tag = 0x8f58652974aa4d2f7af806e8bfc588ea_u128.to_be_bytes();
    let bytes = [&b"GRFT\x02"[..], &[1; 8], &42u64.to_be_bytes(), &tag, &[0; 3]].concat();
    assert_eq!(ProbeKey::new(&[7; 32]).encode(ProbeKind::Call, [1; 8], 42, 40), bytes);
    assert_eq!([ProbeKind::Ping as u8, ProbeKind::Pong as u8], [1, 3]);
}

#[test]
fn what_a_later_release_adds_is_skipped() {
    let decoded = |bytes: &[u8]| format!("{:?}", Frame::decode(bytes).unwrap().unwrap().0);
    assert_eq!(decoded(&[99, 0, 0, 1, 0]), "Unknown");
    assert_eq!(decoded(&message(r#"{"type":"lease","holder":"a"}"#)), "Message(Unknown)");
    assert!(
        decoded(&message(r#"{"type":"endpoints","endpoints":[],"nat":"odd","more":1}"#))
            .contains("nat: Unknown")
    );
}

#[test]
fn an_oversized_frame_is_refused_from_its_header() {
    let [_, a, b, c] = (MAX_BODY as u32 + 1).to_be_bytes();
    assert_eq!(Frame::decode(&[2, a, b, c]), Err(Malformed));
}

#[test]
fn a_probe_is_void_if_any_signed_byte_or_its_length_changes() {
    let key = ProbeKey::new(&[7; 32]);
    let probe = key.encode(ProbeKind::Ping, [1; 8], 42, 100);
    assert_eq!(
        (probe::claimed_sender(&probe), key.decode(&probe)),
        (Some([1; 8]), Some((ProbeKind::Ping, 42)))
    );
    assert_eq!(ProbeKey::new(&[8; 32]).decode(&probe), None);
    assert_eq!(key.decode(&probe[..99]), None);
    for at in 0..37 {
        let mut altered = probe.clone();
        altered[at] ^= 2;
        assert_eq!(key.decode(&altered), None, "byte {at}");
    }
}

#[test]
fn stun_shows_the_source_of_a_request() {
    for source in ["192.0.2.1:32853", "[2001:db8::1]:7"] {
        let source: SocketAddr = source.parse().unwrap();
        let request = stun::request([5; 12]);
        let answer = stun::answer(&request, source).unwrap();
        assert!(stun::is_stun(&request) && stun::is_stun(&answer));
        assert_eq!(stun::read_answer(&answer), Some(([5; 12], source)));
        assert_eq!(stun::answer(&answer, source), None);
    }
}

#[test]
fn a_syn_is_clamped_with_a_right_checksum() {
    let mut packet = syn(0);
    packet::clamp_mss(&mut packet, 1340);
    assert_eq!(packet[43..45], 1300u16.to_be_bytes());
    assert_eq!(checksum(&[&packet[12..20], &[0, 6, 0, 28], &packet[20..]]), 0);
    let clamped = packet.clone();
    packet::clamp_mss(&mut packet, 1420);
    assert_eq!(packet, clamped);
}

#[test]
fn fragments_fit_and_add_up_to_the_packet() {
    let packet = syn(1372);
    let mut whole = Vec::new();
    let fragments = packet::fragments(&packet, 1200, 9);
    for (number, fragment) in fragments.iter().enumerate() {
        let flags = u16::from_be_bytes([fragment[6], fragment[7]]);
        assert!(fragment.len() <= 1200 && checksum(&[&fragment[..20]]) == 0);
        assert_eq!(
            (usize::from(flags & 0x1fff) * 8, flags >> 13),
            (whole.len(), u16::from(number == 0))
        );
        whole.extend_from_slice(&fragment[20..]);
    }
    assert_eq!(whole, packet[20..]);

    let icmp = packet::fragmentation_needed(&packet, 1200).unwrap();
    assert_eq!(
        packet::addresses(&icmp),
        Some((Ipv4Addr::new(10, 0, 0, 2), Ipv4Addr::new(10, 0, 0, 1)))
    );
    assert_eq!((&icmp[26..28], checksum(&[&icmp[20..]])), (&1200u16.to_be_bytes()[..], 0));
    assert_eq!(packet::fragmentation_needed(&fragments[0], 1200), None);
}

#[test]
fn version_1_messages_keep_their_fields() {
    test_support::formats::assert_kept::<Message>("1/messages.json");
    test_support::formats::assert_kept::<Message>("2/map-messages.json");
    test_support::formats::assert_kept::<Message>("2/hub-messages.json");
}

/// A hub and a node of two releases must come to the same digests.
#[test]
fn a_map_has_these_digests() {
    let mut follower = Follower::default();
    for document in test_support::formats::documents("2/map-messages.json") {
        follower.receive(serde_json::from_value(document).unwrap(), |_| None);
    }
    assert!(follower.roster().is_some());
    assert_eq!(follower.take_requests(Default::default()), [Message::Synced]);
}

proptest! {
    #[test]
    fn a_packet_of_any_size_is_fragmented_without_loss(payload in 0..1373usize, mtu in 1200..=1420u16) {
        let packet = syn(payload);
        let fragments = packet::fragments(&packet, mtu, 9);
        prop_assert!(fragments.iter().all(|fragment| fragment.len() <= mtu.into()));
        let joined: Vec<u8> = fragments.iter().flat_map(|fragment| fragment[20..].to_vec()).collect();
        prop_assert_eq!(&joined[..], &packet[20..]);
    }
}
