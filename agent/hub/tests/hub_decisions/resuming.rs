//! Nodes that come back with their maps, and what the others hear of that.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use mesh::follower::Follower;
use mesh::frame::{Frame, Message};
use mesh::map::Candidates;
use mesh::roster::bucket_of;
use tokio::time::{Instant, sleep};

use crate::support::*;

struct Node {
    machine: Machine,
    enrolled: Enrolled,
    map: Follower,
}

impl Node {
    async fn enrol(api: &FakeApi, name: &str) -> Self {
        let machine = Machine::new(name);
        Self { enrolled: machine.enrol(api).await, machine, map: Follower::default() }
    }

    async fn resume(&mut self, hub: &Replica) -> Connection {
        let (mut connection, welcome) = self.machine.connect(hub, &self.enrolled).await;
        assert!(matches!(welcome, Message::Welcome(welcome) if welcome.resumes));
        let saved = self.map.roster().into_iter().flat_map(|roster| roster.iter());
        let saved = Vec::from_iter(saved.map(|(_, listing)| listing.peer.clone()));
        connection.send(Message::Resume { unchanged: !saved.is_empty() }).await;
        let endpoints = vec![([192, 0, 2, 7], 1).into()];
        connection.send(Message::Endpoints(Candidates { endpoints, ..Default::default() })).await;
        self.map = Follower::resuming(saved);
        connection
    }

    /// Follows the hub for a second, and gives the names of the peers that it was sent whole.
    async fn follow(&mut self, connection: &mut Connection) -> Vec<String> {
        let mut names = Vec::new();
        for _ in 0..4 {
            sleep(Duration::from_millis(250)).await;
            for message in connection.ping().await.unwrap() {
                if let Message::Peer(peer) = &message {
                    names.push(peer.member.name.clone());
                }
                self.map.receive(message, |_| None);
            }
            for request in self.map.take_requests(Duration::from_secs(1)) {
                connection.send(request).await;
            }
        }
        names.retain(|name| *name != self.machine.name);
        names
    }

    fn online(&self) -> BTreeMap<&str, bool> {
        let listings = self.map.roster().unwrap().iter();
        listings.map(|(_, it)| (it.peer.member.name.as_str(), it.is_online())).collect()
    }
}

fn tells_of(messages: &[Message], address: Ipv4Addr, online: bool) -> bool {
    messages.iter().any(|message| match message {
        Message::Presence { peers, .. } => peers.0.get(&address) == Some(&online),
        Message::Peer(peer) => peer.member.address == address && peer.online == online,
        _ => false,
    })
}

#[test]
fn a_restarted_hub_sends_no_peer_that_a_node_has_and_takes_away_one_that_is_gone() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut a = Node::enrol(&api, "a").await;
        let mut b = Node::enrol(&api, "b").await;
        let leaver = Node::enrol(&api, "leaver").await;
        let (mut of_a, mut of_b) = (a.resume(&hub).await, b.resume(&hub).await);
        assert_eq!(a.follow(&mut of_a).await.last().unwrap(), "leaver");
        b.follow(&mut of_b).await;
        let (mut leaving, _) = leaver.machine.connect(&hub, &leaver.enrolled).await;
        leaving.send(Message::Leave).await;
        leaving.last_message().await;

        let hub = hub.stop().await.start(&api).await;
        let mut of_a = a.resume(&hub).await;
        assert!(a.follow(&mut of_a).await.is_empty());
        assert_eq!(a.online(), [("a", true), ("b", false)].into());
        let _of_b = b.resume(&hub).await;
        assert!(a.follow(&mut of_a).await.is_empty());
        assert_eq!(a.online(), [("a", true), ("b", true)].into());
    });
}

#[test]
fn nodes_of_either_release_hear_of_a_peer_that_stays_away_or_is_wanted_and_of_no_other() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut mover = Node::enrol(&api, "mover").await;
        let address = mover.machine.address(&api);
        let newer = Node::enrol(&api, "newer").await.resume(&hub).await;
        let mut listeners = [newer, Machine::new("older").join(&api, &hub).await];
        let mut moving = mover.resume(&hub).await;
        advance(1).await;
        for listener in &mut listeners {
            listener.ping().await.unwrap();
        }

        moving.hang_up().await;
        advance(2).await;
        let mut moving = mover.resume(&hub).await;
        for listener in &mut listeners {
            assert_eq!(listener.listen_for(4).await, []);
        }

        moving.hang_up().await;
        advance(4).await;
        for listener in &mut listeners {
            assert!(tells_of(&listener.ping().await.unwrap(), address, false));
        }

        // Its packets do not wait for the batch, and may be answered at once.
        let mut moving = mover.resume(&hub).await;
        let mut packets = Vec::new();
        for name in ["newer", "older"] {
            let peer = api.peers()[name].address.unwrap();
            Frame::Packet { peer, payload: b"hello" }.encode(&mut packets);
        }
        moving.send_bytes(&packets.repeat(2)).await;
        for listener in &mut listeners {
            assert!(tells_of(&listener.packet().await.2, address, true));
            assert_eq!(listener.packet().await.2, []);
        }

        moving.hang_up().await;
        advance(1).await;
        listeners[0].send(Frame::Packet { peer: address, payload: b"hello" }).await;
        assert!(tells_of(&listeners[0].listen_for(1).await, address, false));
    });
}

#[test]
fn a_node_gets_each_bucket_once_for_a_comparison_and_few_comparisons() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut node = Node::enrol(&api, "a").await;
        let mut connection = node.resume(&hub).await;
        connection.listen_for(1).await;
        let own = bucket_of(node.machine.address(&api));
        let have = |bucket| Message::Have { bucket, peers: BTreeMap::new() };
        for message in [have(own), Message::Synced, Message::Compare] {
            connection.send(message).await;
        }
        for message in [have(own), have(own), have(usize::MAX)] {
            connection.send(message).await;
        }
        let answers = connection.ping().await.unwrap();
        assert!(matches!(answers[..], [Message::Buckets { .. }, Message::Peer(_)]), "{answers:?}");
        assert_eq!(hub.dropped("malformed"), 3);

        let began = Instant::now();
        for _ in 0..12 {
            connection.send(Message::Compare).await;
        }
        assert_eq!(connection.ping().await.unwrap().len(), 12);
        assert_eq!(began.elapsed().as_secs(), 5);
    });
}
