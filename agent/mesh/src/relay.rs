//! The hub's relay over UDP: its datagrams, and how a node's address is bound.
//!
//! A node gives the hub a key over TLS, and tags all that it sends with it. It asks for a binding
//! over UDP, the hub sends a random challenge to where that came from, and the node repeats the
//! challenge over TLS. So an address is bound only if what is sent there reaches the node, and a
//! later replay cannot move the binding.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use aws_lc_rs::{constant_time, hmac};
use serde::{Deserialize, Serialize};

use crate::map::Key;
use crate::path::Time;

/// With it, a packet of the full MTU just fills a 1,500-byte link over IPv4.
pub const HEADER: usize = SIGNED + TAG;
const SIGNED: usize = 10;
const TAG: usize = 10;
/// No datagram of WireGuard, of STUN or of a probe starts so.
const MAGIC: u8 = b'R';

/// How long a challenge binds an address.
const LEASE: Duration = Duration::from_secs(30);
/// A younger binding is not renewed.
const RENEWAL: Duration = Duration::from_secs(10);
const CHALLENGE_TIMEOUT: Duration = Duration::from_secs(5);
const CHALLENGE_INTERVAL: Duration = Duration::from_millis(500);
const REQUEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// From a node, with a count that only grows. It is as long as its answer.
    Request = 1,
    /// From the hub, with the count of the request.
    Challenge = 2,
    /// From a node, with a WireGuard packet or a probe for the destination.
    Forward = 3,
    /// The same from the hub. Its tag is blank, since the body is authenticated from end to end.
    Deliver = 4,
}

/// The magic, the kind, two overlay addresses, a tag and the body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Datagram<'a> {
    pub kind: Kind,
    pub source: Ipv4Addr,
    /// Unspecified in a request and in a challenge, whose source is the node.
    pub destination: Ipv4Addr,
    pub body: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// The tag is for [`RelayKey::verifies`] to check.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[MAGIC, kind, ref rest @ ..], body) = bytes.split_first_chunk::<HEADER>()? else {
            return None;
        };
        let kinds = [Kind::Request, Kind::Challenge, Kind::Forward, Kind::Deliver];
        Some(Self {
            kind: kinds.into_iter().find(|&known| known as u8 == kind)?,
            source: (*rest.first_chunk::<4>()?).into(),
            destination: (*rest[4..].first_chunk::<4>()?).into(),
            body,
        })
    }

    /// Writes it with a blank tag at the start of `out`, and gives its length.
    pub fn write(&self, out: &mut [u8]) -> usize {
        let length = HEADER + self.body.len();
        out[..2].copy_from_slice(&[MAGIC, self.kind as u8]);
        out[2..6].copy_from_slice(&self.source.octets());
        out[6..SIGNED].copy_from_slice(&self.destination.octets());
        out[SIGNED..HEADER].fill(0);
        out[HEADER..length].copy_from_slice(self.body);
        length
    }

    /// The count and the challenge, in a datagram of those two kinds.
    pub fn numbers(&self) -> Option<(u64, u64)> {
        let both = u128::from_be_bytes(self.body.try_into().ok()?);
        Some(((both >> 64) as u64, both as u64))
    }
}

/// What a [`RelayKey`] is made from. It lasts for one connection.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(Key);

impl From<[u8; 32]> for Secret {
    fn from(random: [u8; 32]) -> Self {
        Self(Key(random))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// A tag is the start of the HMAC-SHA-256 of all the rest of its datagram.
pub struct RelayKey(hmac::Key);

impl RelayKey {
    pub fn new(Secret(Key(secret)): &Secret) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }

    fn tag(&self, datagram: &[u8]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&self.0);
        context.update(&datagram[..SIGNED]);
        context.update(&datagram[HEADER..]);
        context.sign()
    }

    /// Like [`Datagram::write`], with the tag.
    pub fn write(&self, datagram: &Datagram<'_>, out: &mut [u8]) -> usize {
        let length = datagram.write(out);
        let tag = self.tag(&out[..length]);
        out[SIGNED..HEADER].copy_from_slice(&tag.as_ref()[..TAG]);
        length
    }

    pub fn verifies(&self, datagram: &[u8]) -> bool {
        datagram.get(SIGNED..HEADER).is_some_and(|tag| {
            constant_time::verify_slices_are_equal(&self.tag(datagram).as_ref()[..TAG], tag).is_ok()
        })
    }

    pub fn request(&self, node: Ipv4Addr, count: u64) -> Vec<u8> {
        self.with_numbers(Kind::Request, node, [count, 0])
    }

    pub fn challenge(&self, node: Ipv4Addr, count: u64, challenge: u64) -> Vec<u8> {
        self.with_numbers(Kind::Challenge, node, [count, challenge])
    }

    fn with_numbers(&self, kind: Kind, source: Ipv4Addr, numbers: [u64; 2]) -> Vec<u8> {
        let body = numbers.map(u64::to_be_bytes).concat();
        let mut out = vec![0; HEADER + body.len()];
        let destination = Ipv4Addr::UNSPECIFIED;
        self.write(&Datagram { kind, source, destination, body: &body }, &mut out);
        out
    }
}

/// A node's side of its binding at one hub.
#[derive(Default)]
pub struct NodeBinding {
    requested: u64,
    answered: u64,
    next_request: Time,
    bound_until: Time,
}

impl NodeBinding {
    pub fn is_bound(&self, now: Time) -> bool {
        now < self.bound_until
    }

    /// The count for a request, if one is due.
    pub fn request(&mut self, now: Time) -> Option<u64> {
        (now >= self.next_request).then(|| {
            self.next_request = now + REQUEST_INTERVAL;
            self.requested += 1;
            self.requested
        })
    }

    /// Says whether an authentic challenge is new, and so is to be repeated to the hub.
    pub fn on_challenge(&mut self, now: Time, count: u64) -> bool {
        let is_new = count > self.answered;
        if is_new {
            self.answered = count;
            self.bound_until = now + LEASE - CHALLENGE_TIMEOUT;
        }
        is_new
    }
}

#[derive(Clone, Copy)]
struct Challenge {
    to: SocketAddr,
    value: u64,
    sent: Time,
}

impl Challenge {
    fn is_younger(&self, now: Time, age: Duration) -> bool {
        now < self.sent + age
    }
}

/// The hub's side of one node's binding.
#[derive(Default)]
pub struct HubBinding {
    last_count: u64,
    next_challenge: Time,
    open: Option<Challenge>,
    answered: Option<Challenge>,
}

impl HubBinding {
    /// The one address that the node may send from, and that the hub relays to.
    pub fn address(&self, now: Time) -> Option<SocketAddr> {
        self.answered.filter(|answered| answered.is_younger(now, LEASE)).map(|answered| answered.to)
    }

    /// The challenge with which to answer an authentic request, if any.
    pub fn on_request(
        &mut self,
        now: Time,
        from: SocketAddr,
        count: u64,
        random: u64,
    ) -> Option<u64> {
        if count <= self.last_count {
            return None;
        }
        self.last_count = count;
        let went_there = |challenge: Option<Challenge>, age| {
            challenge.filter(|challenge| challenge.to == from && challenge.is_younger(now, age))
        };
        if now < self.next_challenge || went_there(self.answered, RENEWAL).is_some() {
            return None;
        }
        self.next_challenge = now + CHALLENGE_INTERVAL;
        // Over a slow link, the answer to the last one may be on its way.
        let repeated = went_there(self.open, CHALLENGE_TIMEOUT);
        let challenge = repeated.unwrap_or(Challenge { to: from, value: random, sent: now });
        Some(self.open.insert(challenge).value)
    }

    /// Takes what the node has sent over TLS.
    pub fn on_answer(&mut self, value: u64) {
        self.answered = self.open.take_if(|open| open.value == value).or(self.answered);
    }
}
