//! The hub's side of the map: what it has told its nodes, and what it has yet to tell them.
//!
//! A new peer, a removed one and new candidates are told at once and in full. Who has only come or
//! gone is told in batches, by address, with the digest of the map. A node that has other candidates
//! for such a peer sees that from the digest, and asks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use crate::frame::Message;
use crate::map::{Candidates, Member};
use crate::path::Time;
use crate::presence::{MAX_PRESENCES, Presences};
use crate::roster::{Digest, Listing, Peer, Presence, Roster, bucket_of};

/// Nobody is told of a node that is back within this time.
pub const GRACE: Duration = Duration::from_secs(3);

/// How a node takes the map.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Audience {
    /// It has sent [`Message::Resume`].
    Resuming,
    /// It starts with nothing, and reads only whole entries, as release 0.1 does.
    #[default]
    Plain,
}

/// Every method that gives bytes gives whole frames.
#[derive(Default)]
pub struct Publisher {
    /// As the nodes have been told it.
    roster: Roster,
    /// Each listing's `peer` message.
    frames: BTreeMap<Ipv4Addr, Vec<u8>>,
    /// Those that the next batch calls online.
    arrivals: BTreeMap<Ipv4Addr, Arc<Peer>>,
    /// Those that have disconnected, and from when a batch calls them offline.
    departures: BTreeMap<Ipv4Addr, Time>,
    /// Those added since the first node arrived, for which the nodes hold no candidates.
    newcomers: Option<BTreeSet<Ipv4Addr>>,
}

impl Publisher {
    /// Gives what every node is to be sent.
    pub fn add(&mut self, member: Member) -> &[u8] {
        let peer = Peer::new(member, Candidates::default());
        self.forget_changes(peer.member.address);
        if let Some(newcomers) = &mut self.newcomers {
            newcomers.insert(peer.member.address);
        }
        self.list(Listing { peer, presence: Presence::Unseen })
    }

    pub fn member_at(&self, address: Ipv4Addr) -> Option<&Member> {
        Some(&self.roster.get(address)?.peer.member)
    }

    /// Gives what every node is to be sent.
    pub fn remove(&mut self, address: Ipv4Addr) -> Vec<u8> {
        self.forget_changes(address);
        self.roster.remove(address);
        self.frames.remove(&address);
        Message::Gone { address }.encoded()
    }

    /// A node is connected and has these candidates. `unchanged` is its word that the others have
    /// them already. Gives what every node is to be sent now, which may be nothing.
    pub fn arrive(&mut self, member: Member, candidates: Candidates, unchanged: bool) -> &[u8] {
        let address = member.address;
        let peer = Peer::new(member, candidates);
        self.departures.remove(&address);
        let is_newcomer = self.newcomers.get_or_insert_default().remove(&address);
        let unchanged = unchanged && !is_newcomer;
        let listed = self.roster.get(address).filter(|listed| listed.peer.member == peer.member);
        let is_known = listed.is_some_and(|listed| match listed.presence {
            Presence::Unseen => unchanged || self.arrivals.get(&address) == Some(&peer),
            Presence::Offline | Presence::Online => listed.peer == peer,
        });
        if !is_known {
            self.arrivals.remove(&address);
            return self.list(Listing { peer, presence: Presence::Online });
        }
        if !listed.is_some_and(Listing::is_online) {
            self.arrivals.insert(address, peer);
        }
        &[]
    }

    pub fn depart(&mut self, address: Ipv4Addr, now: Time) {
        self.departures.insert(address, now + GRACE);
    }

    /// Ends the grace of a node that somebody wants to reach, and may reach through another hub.
    /// Says whether it had any left.
    pub fn end_grace(&mut self, address: Ipv4Addr) -> bool {
        self.departures.get_mut(&address).is_some_and(|due| !std::mem::take(due).is_zero())
    }

    pub fn next_departure(&self) -> Option<Time> {
        self.departures.values().min().copied()
    }

    /// Whether it is online, and the next batch is the first to say so.
    pub fn is_arriving(&self, address: Ipv4Addr) -> bool {
        self.arrivals.contains_key(&address)
    }

    /// Tells one node of an arrival ahead of the batch.
    pub fn introduction(&self, address: Ipv4Addr, audience: Audience) -> Vec<u8> {
        let Some(peer) = self.arrivals.get(&address) else { return Vec::new() };
        let message = match audience {
            Audience::Resuming => {
                Message::Presence { peers: Presences([(address, true)].into()), digest: None }
            }
            Audience::Plain => Message::Peer(peer.entry(true)),
        };
        message.encoded()
    }

    /// Who has come and gone since the last batch, for each audience. `None` if nobody has.
    pub fn batch(&mut self, now: Time) -> Option<[(Audience, Vec<u8>); 2]> {
        let mut changed = BTreeSet::new();
        for (address, peer) in std::mem::take(&mut self.arrivals) {
            self.list(Listing { peer, presence: Presence::Online });
            changed.insert(address);
        }
        for (address, _) in Vec::from_iter(self.departures.extract_if(.., |_, due| *due <= now)) {
            if let Some(listed) = self.roster.get(address).filter(|listed| listed.is_online()) {
                self.list(Listing { peer: listed.peer.clone(), presence: Presence::Offline });
                changed.insert(address);
            }
        }
        if changed.is_empty() {
            return None;
        }
        let entries = changed.iter().flat_map(|address| &self.frames[address]).copied().collect();
        let online = |&address| Some((address, self.roster.get(address)?.is_online()));
        let presences = changed.iter().filter_map(online).collect();
        Some([(Audience::Resuming, self.presence(presences)), (Audience::Plain, entries)])
    }

    /// The first that a node is sent of the map. `others` are messages that go before its end.
    pub fn opening(&mut self, recipient: Ipv4Addr, audience: Audience, others: &[u8]) -> Vec<u8> {
        if audience == Audience::Plain {
            let peers = self.frames.iter().filter(|(address, _)| **address != recipient);
            let synced = Message::Synced.encoded();
            let frames = peers.map(|(_, frame)| &frame[..]).chain([others, &synced]);
            return Vec::from_iter(frames).concat();
        }
        let seen = self.roster.iter().filter(|(_, listed)| listed.presence != Presence::Unseen);
        let presences = seen.map(|(address, listed)| (address, listed.is_online())).collect();
        let presence = self.presence(presences);
        // No node saves its own entry, which the digest covers.
        let own = self.frames.get(&recipient).map_or(&[][..], Vec::as_slice);
        [own, others, &presence].concat()
    }

    /// The answer to [`Message::Compare`].
    pub fn buckets(&mut self) -> Vec<u8> {
        Message::Buckets { digests: self.roster.bucket_digests() }.encoded()
    }

    /// The answer to [`Message::Have`].
    pub fn corrections(&self, bucket: usize, theirs: &BTreeMap<Ipv4Addr, Digest>) -> Vec<u8> {
        let mut frames = Vec::new();
        for &address in theirs.keys() {
            if bucket_of(address) == bucket && self.roster.get(address).is_none() {
                frames.extend(Message::Gone { address }.encoded());
            }
        }
        for (address, listed) in self.roster.bucket(bucket) {
            if theirs.get(&address) != Some(&listed.digest()) {
                frames.extend(&self.frames[&address]);
            }
        }
        frames
    }

    /// The answer to a node's [`Message::Synced`].
    pub fn conclusion(&mut self) -> Vec<u8> {
        [Message::Synced.encoded(), self.presence(Vec::new())].concat()
    }

    fn presence(&mut self, mut presences: Vec<(Ipv4Addr, bool)>) -> Vec<u8> {
        presences.sort_unstable();
        let mut chunks = presences.chunks(MAX_PRESENCES);
        let last = chunks.next_back().unwrap_or_default();
        let frame = |chunk: &[_], digest| {
            Message::Presence { peers: Presences(chunk.iter().copied().collect()), digest }
                .encoded()
        };
        let mut frames = Vec::from_iter(chunks.map(|chunk| frame(chunk, None)));
        frames.push(frame(last, Some(self.roster.digest())));
        frames.concat()
    }

    fn list(&mut self, listing: Listing) -> &[u8] {
        let frame = self.frames.entry(listing.peer.member.address).or_default();
        *frame = Message::Peer(listing.entry()).encoded();
        frame.shrink_to_fit();
        self.roster.insert(listing);
        frame
    }

    fn forget_changes(&mut self, address: Ipv4Addr) {
        self.arrivals.remove(&address);
        self.departures.remove(&address);
    }
}
