//! How the hub binds a node's UDP address, and the bytes of the UDP relay.
#![allow(clippy::unwrap_used)]

use std::net::{Ipv4Addr, SocketAddr};

use nodegraft_mesh::frame::Message;
use nodegraft_mesh::path::Time;
use nodegraft_mesh::relay::{Datagram, HubBinding, Kind, NodeBinding, RelayKey};

const NODE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 7);

fn at(seconds: u64) -> Time {
    Time::from_secs(seconds)
}

fn port(number: u16) -> SocketAddr {
    (Ipv4Addr::new(192, 0, 2, 1), number).into()
}

#[test]
fn an_address_is_bound_by_its_own_challenge_and_for_one_lease() {
    let mut hub = HubBinding::default();
    assert_eq!(hub.on_request(at(0), port(1), 1, 11), Some(11));
    assert_eq!(hub.on_request(at(1), port(1), 2, 12), Some(11), "the first may be on its way");
    hub.on_answer(12);
    assert_eq!(hub.address(at(1)), None);
    hub.on_answer(11);
    assert_eq!(hub.on_request(at(2), port(1), 3, 13), None, "it needs no renewal yet");

    assert_eq!(hub.on_request(at(3), port(2), 3, 14), None, "a replay");
    assert_eq!(hub.on_request(at(3), port(2), 4, 15), Some(15));
    hub.on_answer(11);
    assert_eq!([29, 30].map(|now| hub.address(at(now))), [Some(port(1)), None]);
    hub.on_answer(15);
    assert_eq!([32, 33].map(|now| hub.address(at(now))), [Some(port(2)), None]);
}

#[test]
fn a_node_asks_once_a_second_and_answers_a_challenge_once() {
    let mut node = NodeBinding::default();
    assert_eq!([0, 0, 1].map(|now| node.request(at(now))), [Some(1), None, Some(2)]);
    assert!(!node.is_bound(at(1)));
    assert_eq!([2, 2, 1].map(|count| node.on_challenge(at(1), count)), [true, false, false]);
    assert!(node.is_bound(at(20)) && !node.is_bound(at(30)));
}

#[test]
fn the_datagrams_have_these_bytes() {
    let key = RelayKey::new(&[7; 32].into());
    let destination = Ipv4Addr::new(10, 0, 0, 8);
    let forward = Datagram { kind: Kind::Forward, source: NODE, destination, body: b"hi" };
    let [mut sent, mut delivered] = [[0; 22]; 2];
    key.write(&forward, &mut sent);
    Datagram { kind: Kind::Deliver, ..forward }.write(&mut delivered);
    let all = [&key.request(NODE, 1)[..], &key.challenge(NODE, 1, 2), &sent, &delivered];
    assert_eq!(all.map(hex::encode)[..], test_support::formats::documents("2/udp-relay.json"));
}

#[test]
fn the_messages_keep_their_fields_and_the_secret_is_never_printed() {
    test_support::formats::assert_kept::<Message>("2/relay-messages.json");
    let printed = format!("{:?}", Message::Relay { secret: [7; 32].into() });
    assert_eq!(printed, "Relay { secret: Secret }");
}
