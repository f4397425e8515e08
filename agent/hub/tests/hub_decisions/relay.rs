//! The nodes' connections.

use mesh::frame::{Frame, Message, VERSION};
use mesh::map::{Candidates, Key, MAX_ENDPOINTS};
use nodegraft_hub::relay::limits::MAX_CONNECTIONS_PER_NODE;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use crate::support::*;

#[test]
fn a_packet_arrives_under_its_senders_address_and_after_the_update_that_tells_of_it() {
    simulate(async {
        let (api, hub) = overlay().await;
        let sender = Machine::new("sender");
        let recipient = Machine::new("recipient");
        let mut receiving = recipient.join(&api, &hub).await;
        let (mut sending, _) = sender.connect(&hub, &sender.enrol(&api).await).await;

        // In one write, so that no flush comes between.
        let mut bytes = Message::Endpoints(Candidates::default()).encoded();
        Frame::Packet { peer: recipient.address(&api), payload: b"hello" }.encode(&mut bytes);
        sending.send_bytes(&bytes).await;
        let (source, payload, mut before) = receiving.packet().await;
        assert_eq!(source, sender.address(&api));
        assert_eq!(payload, b"hello");
        assert!(
            matches!(before.pop(), Some(Message::Peer(peer)) if peer.member.name == "sender" && peer.online)
        );
    });
}

#[test]
fn a_packet_for_the_hub_goes_to_its_tunnel_and_one_for_nobody_is_counted() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let (mut connection, _) = machine.connect(&hub, &machine.enrol(&api).await).await;
        connection.send(Frame::Packet { peer: hub.own.address, payload: b"too early" }).await;
        connection.ping().await.unwrap();
        assert_eq!(hub.registry.idle_time(), None);
        connection.send(Message::Endpoints(Candidates::default())).await;
        connection.send(Frame::Packet { peer: hub.own.address, payload: b"for the hub" }).await;
        connection.send(Frame::Packet { peer: [10, 9, 9, 9].into(), payload: b"for nobody" }).await;
        connection.ping().await.unwrap();

        assert_eq!(hub.tunnel.packets(), [(machine.address(&api), b"for the hub".to_vec())]);
        assert_eq!(hub.dropped("unauthenticated"), 1);
        assert_eq!(hub.dropped("no_peer"), 1);
        advance(7).await;
        assert_eq!(hub.registry.idle_time().unwrap().as_secs(), 7);
    });
}

#[test]
fn only_a_node_that_is_attached_has_the_udp_relay_and_a_revoked_one_loses_it() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let address = machine.address(&api);
        let is_admitted = async |connection: &mut Connection| {
            connection.send(Message::Relay { secret: [7; 32].into() }).await;
            connection.ping().await.unwrap();
            hub.forwarder.admits(address)
        };
        assert!(!is_admitted(&mut machine.connect(&hub, &enrolled).await.0).await);
        let mut first = machine.attach(&hub, &enrolled).await;
        assert!(is_admitted(&mut first).await);

        let mut second = machine.attach(&hub, &enrolled).await;
        assert!(!hub.forwarder.admits(address), "the first connection's key is void");
        assert!(is_admitted(&mut second).await);
        first.last_message().await;
        assert!(hub.forwarder.admits(address));

        api.admin().revoke("a").await.unwrap();
        assert!(matches!(second.message().await, Ok(Message::Refused { .. })));
        assert!(!hub.forwarder.admits(address));
    });
}

#[test]
fn the_hub_talks_only_to_its_own_certificates_and_its_own_version() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let (other_api, _other_hub) = overlay().await;
        let of_another_ca = machine.enrol(&other_api).await;
        let answer = async |certificate: Option<_>, version| {
            let identity = certificate.map(|certificate| (&machine, certificate));
            let mut connection = Connection::open(&hub, &enrolled.ca, identity).await;
            connection.send(Message::Hello { version }).await;
            connection.message().await.ok()
        };
        assert_eq!(answer(None, VERSION).await, None);
        assert_eq!(answer(Some(&of_another_ca), VERSION).await, None);
        let Some(Message::Refused { reason, .. }) = answer(Some(&enrolled), 0).await else {
            panic!()
        };
        assert_contains(reason, "version");
        let Some(Message::Welcome(welcome)) = answer(Some(&enrolled), 99).await else { panic!() };
        assert_eq!(welcome.version, VERSION);
        assert_eq!(welcome.hub, hub.own);
        assert_eq!(Some(welcome.you), api.peers()["a"].member("a"));
        assert_eq!(hub.dropped("unauthenticated"), 3);
    });
}

#[test]
fn a_client_that_speaks_no_tls_or_says_nothing_is_dropped_and_counted() {
    simulate(async {
        let (_api, hub) = overlay().await;
        for (opening, seconds) in
            [(&b"GET / HTTP/1.1\r\n\r\n"[..], 0), (b"\x16\x03\x01", 10), (b"", 10)]
        {
            let began = Instant::now();
            let mut stream = hub.dial();
            stream.write_all(opening).await.unwrap();
            stream.read_to_end(&mut Vec::new()).await.unwrap();
            assert_eq!(began.elapsed().as_secs(), seconds);
        }
        assert_eq!(hub.dropped("unauthenticated"), 3);
    });
}

/// The kinds of frame.
const MESSAGE: u8 = 1;
const PACKET: u8 = 2;
const OF_A_LATER_VERSION: u8 = 0x7f;

fn raw_frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32).to_be_bytes()[1..], body].concat()
}

#[test]
fn a_malformed_frame_is_counted_and_ends_that_connection_alone() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut bystander = Machine::new("b").join(&api, &hub).await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let malformed = [
            vec![PACKET, 0],
            raw_frame(PACKET, &[0; 1000])[..500].to_vec(),
            raw_frame(PACKET, b"\x0a"),
            raw_frame(PACKET, &[0; 20_000]),
            vec![MESSAGE, 0xff, 0xff, 0xff],
            raw_frame(MESSAGE, b"\xfe\x00not JSON"),
            raw_frame(MESSAGE, &[b'['; 10_000]),
            raw_frame(MESSAGE, br#"{"type": "endpoints", "endpoints": 7}"#),
        ];
        for (count, bytes) in (1..).zip(malformed) {
            let (mut connection, _) = machine.connect(&hub, &enrolled).await;
            connection.send_bytes(&bytes).await;
            connection.hang_up().await;
            assert_eq!(connection.last_message().await, None);
            assert_eq!(hub.dropped("malformed"), count);
        }
        bystander.ping().await.unwrap();
    });
}

#[test]
fn a_newer_node_is_served_in_spite_of_its_unknown_frames_messages_and_fields() {
    simulate(async {
        let (api, hub) = overlay().await;
        let recipient = Machine::new("recipient");
        let mut receiving = recipient.join(&api, &hub).await;
        let newer = Machine::new("newer");
        let enrolled = newer.enrol(&api).await;
        let mut sending = Connection::open(&hub, &enrolled.ca, Some((&newer, &enrolled))).await;
        for message in [
            r#"{"type": "hello", "version": 2, "novelty": [1]}"#,
            r#"{"type": "novelty"}"#,
            r#"{"type": "endpoints", "endpoints": [], "nat": "a-new-kind", "novelty": [1]}"#,
        ] {
            sending.send_bytes(&raw_frame(MESSAGE, message.as_bytes())).await;
            sending.send_bytes(&raw_frame(OF_A_LATER_VERSION, b"novelty")).await;
        }
        sending.send(Frame::Packet { peer: recipient.address(&api), payload: b"hello" }).await;
        assert_eq!(receiving.packet().await.0, newer.address(&api));
        assert_eq!(hub.registry.connected_names(), ["newer", "recipient"]);
    });
}

#[test]
fn nodes_connect_and_their_packets_flow_while_the_api_server_is_away() {
    simulate(async {
        let (api, hub) = overlay().await;
        let sender = Machine::new("sender");
        let enrolled = sender.enrol(&api).await;
        let recipient = Machine::new("recipient");
        let mut receiving = recipient.join(&api, &hub).await;
        hub.link.cut();
        receiving.listen_for(120).await;

        let mut sending = sender.attach(&hub, &enrolled).await;
        for peer in [hub.own.address, recipient.address(&api)] {
            sending.send(Frame::Packet { peer, payload: b"hello" }).await;
        }
        assert_eq!(receiving.packet().await.0, sender.address(&api));
        assert_eq!(hub.tunnel.packets().len(), 1);
    });
}

#[test]
fn a_node_holds_few_connections_and_none_that_it_does_not_attach() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let mut connections = Vec::new();
        for _ in 0..=MAX_CONNECTIONS_PER_NODE {
            connections.push(machine.connect(&hub, &enrolled).await.0);
        }
        assert!(connections.pop().unwrap().ping().await.is_err());
        for is_open in [true, true, false] {
            advance(4).await;
            for connection in &mut connections {
                assert_eq!(connection.ping().await.is_ok(), is_open);
            }
        }
        machine.attach(&hub, &enrolled).await;
    });
}

#[test]
fn a_new_connection_replaces_the_old_and_a_silent_one_is_ended() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let old = machine.attach(&hub, &enrolled).await;
        let _new = machine.attach(&hub, &enrolled).await;
        old.last_message().await;
        advance(24).await;
        assert_eq!(hub.registry.connected_names(), ["a"]);
        advance(2).await;
        assert!(hub.registry.connected_names().is_empty());
    });
}

#[test]
fn endpoints_are_filtered_and_capped_before_others_hear_of_them() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut announcing = Machine::new("a").join(&api, &hub).await;
        let mut listening = Machine::new("b").join(&api, &hub).await;
        let usable: Vec<_> = (1..40).map(|port| ([192, 0, 2, 7], port).into()).collect();
        let mut endpoints = vec!["127.0.0.1:1".parse().unwrap(), "10.127.0.9:1".parse().unwrap()];
        endpoints.extend(&usable);
        let hostname = Some("a".repeat(8000));
        announcing
            .send(Message::Endpoints(Candidates { endpoints, hostname, ..Candidates::default() }))
            .await;
        let Message::Peer(peer) = listening.message().await.unwrap() else { panic!() };
        assert_eq!(peer.candidates.endpoints, usable[..MAX_ENDPOINTS]);
        assert_eq!(peer.candidates.hostname, None);
    });
}

#[test]
fn a_node_that_leaves_loses_its_record() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let (mut connection, _) = machine.connect(&hub, &machine.enrol(&api).await).await;
        let address = machine.address(&api);
        connection.send(Message::Leave).await;
        assert_eq!(connection.last_message().await, Some(Message::Gone { address }));

        // Not even a loss that follows at once brings it back.
        api.delete_all(PEERS);
        advance(30).await;
        assert_eq!(api.peers().into_keys().collect::<Vec<_>>(), ["hub.a"]);
    });
}

#[test]
fn a_node_may_change_to_a_key_that_no_other_name_holds() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let rekey = async |key| {
            let (mut connection, _) = machine.connect(&hub, &enrolled).await;
            connection.send(Message::Rekey { key }).await;
            connection.last_message().await
        };
        assert_eq!(rekey(hub.own.key).await, None);
        assert_eq!(api.peers()["a"].key, Some(machine.wireguard_key));
        let key = Key([7; 32]);
        assert_eq!(rekey(key).await, Some(Message::Rekey { key }));
        assert_eq!(api.peers()["a"].key, Some(key));
        assert_eq!(api.claims_of("a").len(), 3);
    });
}
