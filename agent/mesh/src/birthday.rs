//! When, and how much, a hard NAT and an easy one search for a direct path by birthday probing.
//!
//! The hard side opens many sockets towards the easy side's one public address, and each gets a
//! random port in its router. The easy side probes random ports of that router until it meets one.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::features::Features;
use crate::map::Candidates;
use crate::nat::Nat;
use crate::route::Time;

pub const SOCKETS: usize = 256;
/// They meet one of the sockets in more than 99.9% of attempts.
pub const PROBES: usize = 2000;
pub const PROBE_INTERVAL: Duration = Duration::from_millis(10);
/// How long the sockets stay open. That is enough for all the probes.
pub const ATTEMPT: Duration = Duration::from_secs(22);
pub const INVITATION_INTERVAL: Duration = Duration::from_millis(500);
/// The ports that a NAT chooses among.
const PORTS: RangeInclusive<u16> = 1024..=u16::MAX;

/// Traffic counts once it has gone on for this long, with no gap as long as [`MAX_GAP`].
const MIN_TRAFFIC: Duration = Duration::from_secs(2);
const MAX_GAP: Duration = Duration::from_secs(12);
const INVITATION_HOLDS: Duration = Duration::from_secs(2);
const MIN_PAUSE: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Hard,
    Easy,
}

/// This machine's side and the peer's public endpoint, if probing can help and both allow it.
pub fn pairing(own: &Candidates, theirs: &Candidates) -> Option<(Side, SocketAddr)> {
    let side = match (own.nat, theirs.nat) {
        (Nat::Hard, Nat::Easy) => Side::Hard,
        (Nat::Easy, Nat::Hard) => Side::Easy,
        _ => return None,
    };
    let is_allowed = [own, theirs].iter().all(|it| it.features.has(Features::PORT_PROBING));
    let public = *theirs.endpoints.first()?;
    // No peer may have this machine scan a host of its own network.
    let is_public = matches!(public.ip(), IpAddr::V4(address) if !address.is_private());
    (is_allowed && is_public).then_some((side, public))
}

/// The ports of one attempt. None comes twice.
pub fn ports(random: &mut fastrand::Rng) -> Vec<u16> {
    let mut ports = random.choose_multiple(PORTS, PROBES);
    random.shuffle(&mut ports);
    ports
}

/// Tunnelled packets that have gone by relay, for lack of a direct path. Probes are not traffic.
#[derive(Debug, Clone, Copy)]
pub struct RelayedTraffic {
    since: Time,
    last: Time,
    invited: Option<Time>,
}

impl RelayedTraffic {
    /// With one more packet.
    pub fn after(earlier: Option<Self>, now: Time) -> Self {
        match earlier {
            Some(earlier) if earlier.goes_on(now) => Self { last: now, ..earlier },
            _ => Self { since: now, last: now, invited: None },
        }
    }

    pub fn on_invitation(&mut self, now: Time) {
        self.invited = Some(now);
    }

    pub fn goes_on(&self, now: Time) -> bool {
        now < self.last + MAX_GAP
    }

    /// Whether that side should be probing.
    pub fn calls_for(&self, side: Side, now: Time) -> bool {
        let is_invited = self.invited.is_some_and(|invited| now < invited + INVITATION_HOLDS);
        self.goes_on(now)
            && self.last >= self.since + MIN_TRAFFIC
            && (side == Side::Hard || is_invited)
    }
}

/// For one peer.
#[derive(Default)]
pub struct Backoff {
    failures: u32,
    next_attempt: Time,
}

impl Backoff {
    pub fn is_over(&self, now: Time) -> bool {
        now >= self.next_attempt
    }

    pub fn on_attempt_ended(&mut self, now: Time, side: Side, found: bool) {
        self.failures = if found { 0 } else { self.failures + 1 };
        let pause = (MIN_PAUSE * (1 << self.failures.min(8))).min(MAX_PAUSE);
        // The hard side begins, and the other must be ready by then.
        self.next_attempt = now + if side == Side::Hard { pause } else { pause / 2 };
    }
}
