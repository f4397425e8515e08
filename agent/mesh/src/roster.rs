//! One hub's map as a tree of hashes, so that two copies with no common history can be compared.
//!
//! Each peer has a digest, each bucket of peers the digest of those, and the map that of its buckets.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::map::{Candidates, MapEntry, Member};

pub const BUCKETS: usize = 64;

/// The first half of a SHA-256.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(pub [u8; 16]);

impl Digest {
    fn of(bytes: &[u8]) -> Self {
        let whole = digest(&SHA256, bytes);
        Self(std::array::from_fn(|at| whole.as_ref()[at]))
    }

    fn of_all(parts: impl Iterator<Item = Self>) -> Self {
        Self::of(Vec::from_iter(parts.map(|part| part.0)).as_flattened())
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        hex::encode(digest.0)
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

/// What lasts of a peer from one connection to the next. All maps of a process share it.
#[derive(Debug, PartialEq, Eq)]
pub struct Peer {
    pub member: Member,
    pub candidates: Candidates,
    digest: Digest,
    digest_without_candidates: Digest,
}

impl Peer {
    pub fn new(member: Member, mut candidates: Candidates) -> Arc<Self> {
        let digest_with = |candidates: &Candidates| {
            Digest::of(&serde_json::to_vec(&(&member, candidates)).unwrap_or_default())
        };
        let digest = digest_with(&candidates);
        let digest_without_candidates = digest_with(&Candidates::default());
        candidates.endpoints.shrink_to_fit();
        Arc::new(Self { member, candidates, digest, digest_without_candidates })
    }

    pub fn entry(&self, online: bool) -> MapEntry {
        MapEntry { member: self.member.clone(), candidates: self.candidates.clone(), online }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// It has not connected since the hub started, so its candidates are no part of this map.
    Unseen,
    Offline,
    Online,
}

impl Presence {
    pub fn seen(online: bool) -> Self {
        if online { Self::Online } else { Self::Offline }
    }
}

#[derive(Debug, Clone)]
pub struct Listing {
    pub peer: Arc<Peer>,
    pub presence: Presence,
}

impl Listing {
    pub fn is_online(&self) -> bool {
        self.presence == Presence::Online
    }

    /// As the hub sends it.
    pub fn entry(&self) -> MapEntry {
        let mut entry = self.peer.entry(self.is_online());
        if self.presence == Presence::Unseen {
            entry.candidates = Candidates::default();
        }
        entry
    }

    /// Two listings have the same digest if they have the same [`Self::entry`].
    pub fn digest(&self) -> Digest {
        let mut digest = match self.presence {
            Presence::Unseen => self.peer.digest_without_candidates,
            Presence::Offline | Presence::Online => self.peer.digest,
        };
        digest.0[15] ^= u8::from(self.is_online());
        digest
    }
}

impl From<MapEntry> for Listing {
    fn from(MapEntry { member, candidates, online }: MapEntry) -> Self {
        let is_unseen = !online && candidates == Candidates::default();
        let presence = if is_unseen { Presence::Unseen } else { Presence::seen(online) };
        Self { peer: Peer::new(member, candidates), presence }
    }
}

#[derive(Default)]
struct Bucket {
    listings: BTreeMap<Ipv4Addr, Listing>,
    /// `None` after a change.
    digest: Option<Digest>,
}

pub struct Roster {
    buckets: Vec<Bucket>,
}

impl Default for Roster {
    fn default() -> Self {
        Self { buckets: (0..BUCKETS).map(|_| Bucket::default()).collect() }
    }
}

pub fn bucket_of(address: Ipv4Addr) -> usize {
    address.to_bits() as usize % BUCKETS
}

impl Roster {
    pub fn get(&self, address: Ipv4Addr) -> Option<&Listing> {
        self.buckets[bucket_of(address)].listings.get(&address)
    }

    pub fn insert(&mut self, listing: Listing) {
        let address = listing.peer.member.address;
        self.change(address).insert(address, listing);
    }

    pub fn remove(&mut self, address: Ipv4Addr) {
        self.change(address).remove(&address);
    }

    fn change(&mut self, address: Ipv4Addr) -> &mut BTreeMap<Ipv4Addr, Listing> {
        let bucket = &mut self.buckets[bucket_of(address)];
        bucket.digest = None;
        &mut bucket.listings
    }

    /// In no useful order.
    pub fn iter(&self) -> impl Iterator<Item = (Ipv4Addr, &Listing)> {
        (0..BUCKETS).flat_map(|bucket| self.bucket(bucket))
    }

    /// A bucket that does not exist is empty.
    pub fn bucket(&self, bucket: usize) -> impl Iterator<Item = (Ipv4Addr, &Listing)> {
        let listings = self.buckets.get(bucket).into_iter().flat_map(|bucket| &bucket.listings);
        listings.map(|(&address, listing)| (address, listing))
    }

    pub fn bucket_digests(&mut self) -> Vec<Digest> {
        let digest_of = |Bucket { listings, digest }: &mut Bucket| {
            *digest.get_or_insert_with(|| Digest::of_all(listings.values().map(Listing::digest)))
        };
        self.buckets.iter_mut().map(digest_of).collect()
    }

    pub fn digest(&mut self) -> Digest {
        Digest::of_all(self.bucket_digests().into_iter())
    }
}
