//! A node and its hubs, which bring the node's map up to date over connections that may break.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use nodegraft_mesh::follower::Follower;
use nodegraft_mesh::frame::{Frame, MAX_HAD, Message};
use nodegraft_mesh::map::{Candidates, Key, MapEntry, Member, Role};
use nodegraft_mesh::path::Time;
use nodegraft_mesh::presence::{MAX_PRESENCES, Presences};
use nodegraft_mesh::publisher::{Audience, GRACE, Publisher};
use nodegraft_mesh::roster::{BUCKETS, Digest, Peer};
use proptest::prelude::*;
use test_support::property::check;

const OWN: u32 = 0;

fn address(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(0xdede_dede + number)
}

fn member(number: u32, key: u8) -> Member {
    let (name, key) = (format!("node-{number}"), Key([key; 32]));
    Member { name, role: Role::Node, key, address: address(number), pod_cidr: None }
}

/// Place 0 is no place at all.
fn candidates(place: u8) -> Candidates {
    let endpoints = (place > 0).then(|| ([192, 0, 2, place], 41641).into());
    Candidates { endpoints: Vec::from_iter(endpoints), ..Candidates::default() }
}

/// One replica and the node's connection to it. Everything passes through its encoding.
#[derive(Default)]
struct Replica {
    publisher: Publisher,
    /// What the publisher should come to say, kept without it.
    truth: BTreeMap<Ipv4Addr, MapEntry>,
    follower: Option<Follower>,
    to_node: VecDeque<Message>,
    to_hub: VecDeque<Message>,
    sent_bytes: usize,
}

fn messages(mut bytes: &[u8]) -> Vec<Message> {
    let mut messages = Vec::new();
    while let Some((Frame::Message(message), length)) = Frame::decode(bytes).unwrap() {
        messages.push(*message);
        bytes = &bytes[length..];
    }
    assert!(bytes.is_empty());
    messages
}

impl Replica {
    fn send(&mut self, bytes: &[u8]) {
        if self.follower.is_some() {
            self.sent_bytes += bytes.len();
            self.to_node.extend(messages(bytes));
        }
    }

    fn enrol(&mut self, member: Member) {
        self.remove(member.address);
        let frames = self.publisher.add(member.clone()).to_vec();
        self.send(&frames);
        let entry = MapEntry { member, candidates: Candidates::default(), online: false };
        self.truth.insert(entry.member.address, entry);
    }

    fn remove(&mut self, address: Ipv4Addr) {
        if self.truth.remove(&address).is_some() {
            let frames = self.publisher.remove(address);
            self.send(&frames);
        }
    }

    fn arrive(&mut self, number: u32, place: u8, unchanged: bool) {
        let Some(entry) = self.truth.get_mut(&address(number)) else { return };
        (entry.candidates, entry.online) = (candidates(place), true);
        let frames =
            self.publisher.arrive(entry.member.clone(), candidates(place), unchanged).to_vec();
        self.send(&frames);
    }

    fn depart(&mut self, number: u32, now: Time) {
        if let Some(entry) = self.truth.get_mut(&address(number)).filter(|entry| entry.online) {
            entry.online = false;
            self.publisher.depart(address(number), now);
        }
    }

    fn batch(&mut self, now: Time) {
        if let Some([(Audience::Resuming, frames), _]) = self.publisher.batch(now) {
            self.send(&frames);
        }
    }

    fn disconnect(&mut self) {
        (self.follower, self.to_node, self.to_hub) = Default::default();
    }

    fn restart(&mut self) {
        let truth = std::mem::take(self).truth;
        truth.into_values().for_each(|entry| self.enrol(entry.member));
    }

    fn answer_one(&mut self) {
        let frames = match self.to_hub.pop_front() {
            Some(Message::Compare) => self.publisher.buckets(),
            Some(Message::Have { bucket, peers }) => self.publisher.corrections(bucket, &peers),
            Some(Message::Synced) => self.publisher.conclusion(),
            Some(other) => panic!("{other:?}"),
            None => return,
        };
        self.send(&frames);
    }

    fn copy(&self) -> Option<BTreeMap<Ipv4Addr, MapEntry>> {
        let listings = self.follower.as_ref()?.roster()?.iter();
        Some(listings.map(|(address, listing)| (address, listing.entry())).collect())
    }
}

#[derive(Default)]
struct World {
    hubs: [Replica; 2],
    /// The node's saved map.
    known: BTreeMap<Ipv4Addr, Arc<Peer>>,
    now: Time,
}

impl World {
    /// The nodes with these numbers, all connected to the first hub, and known to the node.
    fn of(numbers: impl Iterator<Item = u32>) -> Self {
        let mut world = Self::default();
        for number in numbers {
            world.hubs[0].enrol(member(number, 0));
            world.hubs[0].arrive(number, 1, false);
            world.known.insert(address(number), Peer::new(member(number, 0), candidates(1)));
        }
        world
    }

    fn connect(&mut self, hub: usize) {
        let replica = &mut self.hubs[hub];
        replica.disconnect();
        replica.arrive(OWN, 1, true);
        let others = self.known.values().filter(|peer| peer.member.address != address(OWN));
        replica.follower = Some(Follower::resuming(others.cloned()));
        let frames = replica.publisher.opening(address(OWN), Audience::Resuming, &[]);
        replica.send(&frames);
    }

    fn receive_one(&mut self, hub: usize) {
        let Replica { follower: Some(follower), to_node, to_hub, .. } = &mut self.hubs[hub] else {
            return;
        };
        if let Some(message) = to_node.pop_front() {
            follower.receive(message, |address| self.known.get(&address).cloned());
        }
        for request in follower.take_requests(self.now) {
            to_hub.extend(messages(&request.encoded()));
        }
    }

    fn save(&mut self, hub: usize) {
        if let Some(roster) = self.hubs[hub].follower.as_ref().and_then(Follower::roster) {
            self.known = roster.iter().map(|(at, listing)| (at, listing.peer.clone())).collect();
        }
    }

    fn exchange_all(&mut self, hub: usize) {
        self.receive_one(hub);
        while !(self.hubs[hub].to_node.is_empty() && self.hubs[hub].to_hub.is_empty()) {
            self.hubs[hub].answer_one();
            self.receive_one(hub);
        }
    }

    #[track_caller]
    fn settle(&mut self, hub: usize) {
        for _ in 0..2 {
            self.now += Duration::from_secs(300);
            self.hubs[hub].batch(self.now);
            self.exchange_all(hub);
        }
        assert!(self.hubs[hub].copy().as_ref() == Some(&self.hubs[hub].truth));
    }
}

#[test]
fn any_changes_restarts_and_switches_of_replica_end_with_equal_maps() {
    let step = (0..22u8, 0..2usize, 1..7u32, 0..3u8, any::<bool>());
    check(1000, prop::collection::vec(step, 0..120), |steps| {
        // Three peers to a bucket.
        let spread = |number| number * BUCKETS as u32 / 2;
        let mut world = World::of((0..4).map(spread));
        world.hubs[1].enrol(member(OWN, 0));
        for (action, hub, number, variant, claim) in steps {
            let (number, replica) = (spread(number), &mut world.hubs[hub]);
            match action {
                0 | 1 => replica.enrol(member(number, variant)),
                2 => replica.remove(address(number)),
                3..=5 => replica.arrive(number, variant, claim),
                6 => replica.depart(number, world.now),
                7 | 8 => replica.batch(world.now),
                9 => {
                    let publisher = &replica.publisher;
                    replica.send(&publisher.introduction(address(number), Audience::Resuming));
                }
                10 => _ = replica.publisher.end_grace(address(number)),
                11 if claim => replica.restart(),
                11 | 12 => world.connect(hub),
                13 => world.save(hub),
                14 => world.now += Duration::from_secs(2),
                15..=17 => (0..=variant).for_each(|_| replica.answer_one()),
                _ => (0..=variant * 3).for_each(|_| world.receive_one(hub)),
            }
            // A copy that is in force has the hub's members, even while its endpoints lag.
            let replica = &world.hubs[hub];
            if let Some(copy) = replica.copy().filter(|_| replica.to_node.is_empty()) {
                let [ours, theirs] = [&copy, &replica.truth]
                    .map(|map| Vec::from_iter(map.values().map(|entry| &entry.member)));
                assert_eq!(ours, theirs);
            }
        }
        for hub in 0..2 {
            if world.hubs[hub].follower.is_none() {
                world.connect(hub);
            }
            world.settle(hub);
        }
    });
}

#[test]
fn a_fleet_that_returns_to_a_restarted_hub_costs_a_node_a_few_bytes_for_each_peer() {
    let mut world = World::of(0..5000);
    world.hubs[0].restart();
    world.connect(0);
    let mut order = Vec::from_iter(1..5000);
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    for batch in order.chunks(200) {
        batch.iter().for_each(|&number| world.hubs[0].arrive(number, 1, true));
        world.hubs[0].batch(world.now);
        world.exchange_all(0);
    }
    world.settle(0);
    assert!(world.hubs[0].sent_bytes < 10_000, "{}", world.hubs[0].sent_bytes);
}

#[test]
fn a_node_that_was_away_gets_only_what_has_changed() {
    let mut world = World::of(0..1000);
    let hub = &mut world.hubs[0];
    hub.remove(address(7));
    hub.enrol(member(8, 1));
    hub.arrive(9, 2, false);
    hub.depart(10, world.now);
    world.connect(0);
    world.settle(0);
    // The whole map has 200,000.
    assert!(world.hubs[0].sent_bytes < 5000, "{}", world.hubs[0].sent_bytes);
}

#[test]
fn a_bucket_that_no_frame_can_list_loses_its_removed_peers_too() {
    let in_one_bucket = |count| count * BUCKETS as u32;
    let last = MAX_HAD as u32 + 20;
    let mut world = World::of((0..=last).map(in_one_bucket));
    world.hubs[0].remove(address(in_one_bucket(last)));
    world.connect(0);
    world.settle(0);
}

#[test]
fn a_reconnect_within_the_grace_tells_nobody() {
    let publisher = &mut World::of(0..2).hubs[0].publisher;
    publisher.depart(address(1), Time::ZERO);
    assert_eq!(publisher.batch(GRACE / 2), None);
    assert!(publisher.arrive(member(1, 0), candidates(1), false).is_empty());
    assert_eq!(publisher.batch(GRACE), None);
    publisher.depart(address(1), GRACE);
    assert!(publisher.batch(GRACE * 2).is_some());
}

#[test]
fn a_node_that_has_just_enrolled_is_announced_whole_whatever_it_claims() {
    let publisher = &mut World::of(0..2).hubs[0].publisher;
    publisher.add(member(2, 0));
    let told = messages(publisher.arrive(member(2, 0), candidates(1), true));
    assert!(matches!(&told[..], [Message::Peer(entry)] if entry.candidates == candidates(1)));
}

#[test]
fn a_node_that_can_never_have_the_hubs_digest_asks_ever_more_seldom() {
    let mut follower = Follower::default();
    let digest = Some(Digest([1; 16]));
    let asks = |second: &u64| {
        follower.receive(Message::Synced, |_| None);
        follower.receive(Message::Presence { peers: Presences::default(), digest }, |_| None);
        !follower.take_requests(Duration::from_secs(*second)).is_empty()
    };
    let seconds = Vec::from_iter((0..1000).filter(asks));
    assert_eq!(seconds, [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811]);
}

#[test]
fn the_longest_list_of_presences_fits_in_a_frame() {
    let step = u32::MAX / MAX_PRESENCES as u32;
    let far_apart = (0..MAX_PRESENCES as u32).map(|at| ((at * step).into(), at % 3 == 0));
    let message = Message::Presence { peers: Presences(far_apart.collect()), digest: None };
    assert_eq!(messages(&message.clone().encoded()), [message]);
    for damaged in ["gA", "//////8B", "/////x8C", "*"] {
        assert!(Presences::try_from(damaged.to_owned()).is_err(), "{damaged}");
    }
}
