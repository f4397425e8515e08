//! Chooses the path to one peer: the relay over TCP at first, then the best endpoint that answers,
//! or else the relay over UDP.
//!
//! Only an answer to our own probe makes a path count, so a one-way path is never used.
//! Heartbeats are as large as the packets that the path is trusted with. When its MTU shrinks it
//! falls silent like any broken path, and is measured again.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crate::MTU;
use crate::birthday::RelayedTraffic;
use crate::handover::Handover;
use crate::map::MAX_ENDPOINTS;
pub use crate::route::{Endpoint, Route, Time, Transport};

/// Probing stops this long after the last packet.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// After this much silence, packets go by relay too. TCP resends at about 1.5 s and 3 s, and then
/// not until 6 s, so the switch has to come clearly before the third second.
const STALE: Duration = Duration::from_secs(2);
/// How long a stale path is kept.
const STALE_TIMEOUT: Duration = Duration::from_secs(4);
/// How often a working path is checked for a LAN beside it, or a larger MTU.
const REDISCOVER: Duration = Duration::from_secs(15);
/// The least time between reactions to a peer's probes.
const REACTION_INTERVAL: Duration = Duration::from_millis(200);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PROBES: usize = 256;
/// What fits in links of 1,500, 1,460, 1,450, 1,400 and 1,280 bytes, over IPv4 or IPv6.
const SIZES: [u16; 7] = [MTU, 1400, 1380, 1340, 1320, 1280, 1200];

/// A probe for the caller to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    pub to: Route,
    pub id: u64,
    /// The size of the tunnelled packet that it stands for, or 0 for the least.
    pub size: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Path {
    pub endpoint: Endpoint,
    pub mtu: u16,
    pub latency: Duration,
    last_pong: Time,
    /// One end has moved since then.
    is_doubted: bool,
}

/// The relay over UDP, as its last answer has shown it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RelayPath {
    pub mtu: u16,
    latency: Duration,
    last_pong: Time,
}

/// Allows one kind of reaction to a peer's probes at most once in [`REACTION_INTERVAL`].
#[derive(Default)]
struct Throttle {
    next: Time,
}

impl Throttle {
    fn allows(&mut self, now: Time) -> bool {
        if now < self.next {
            return false;
        }
        self.next = now + REACTION_INTERVAL;
        true
    }
}

pub struct PathSelector {
    candidates: Vec<Endpoint>,
    /// Where the peer's own probes came from, which is all that is known of a hard NAT's port.
    learned: VecDeque<Endpoint>,
    current: Option<Path>,
    /// The peer has left this address, which may go on answering while its old uplink is up.
    former_address: Option<IpAddr>,
    stale_since: Option<Time>,
    /// There is never both this and `current`.
    udp_relay: Option<RelayPath>,
    /// The time of the last answer to a call, and how long it took.
    relay: Option<(Time, Duration)>,
    handover: Handover,
    relayed: Option<RelayedTraffic>,
    active_until: Time,
    next_heartbeat: Time,
    next_discovery: Time,
    failed_discoveries: u32,
    call_answers: Throttle,
    reverse_probes: Throttle,
    mtu_probes: Throttle,
    pending: VecDeque<(Probe, Time)>,
    outgoing: Vec<Probe>,
    random: fastrand::Rng,
}

impl PathSelector {
    pub fn new(seed: u64) -> Self {
        Self {
            candidates: Vec::new(),
            learned: VecDeque::new(),
            current: None,
            former_address: None,
            stale_since: None,
            udp_relay: None,
            relay: None,
            handover: Handover::default(),
            relayed: None,
            active_until: Time::ZERO,
            next_heartbeat: Time::ZERO,
            next_discovery: Time::ZERO,
            failed_discoveries: 0,
            call_answers: Throttle::default(),
            reverse_probes: Throttle::default(),
            mtu_probes: Throttle::default(),
            pending: VecDeque::new(),
            outgoing: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_active(&self, now: Time) -> bool {
        now < self.active_until
    }

    /// The direct path, unless it is stale.
    pub fn healthy_path(&self, now: Time) -> Option<Path> {
        self.current.filter(|path| !path.is_doubted && now.saturating_sub(path.last_pong) < STALE)
    }

    /// The relay over UDP, if it is in use.
    pub fn udp_relay(&self, now: Time) -> Option<RelayPath> {
        self.udp_relay.filter(|path| now.saturating_sub(path.last_pong) < STALE)
    }

    pub fn transport(&self, now: Time) -> Transport {
        match (self.healthy_path(now), self.current) {
            (Some(path), _) => Transport::Direct(path.endpoint.address),
            (None, Some(path)) => Transport::Both(path.endpoint.address),
            (None, None) if self.udp_relay(now).is_some() => Transport::UdpRelay,
            (None, None) => Transport::Relay,
        }
    }

    /// The slowest way that a packet takes now.
    pub fn route(&self, now: Time) -> Route {
        match (self.healthy_path(now), self.udp_relay(now)) {
            (Some(path), _) => Route::Direct(path.endpoint),
            (None, Some(_)) => Route::UdpRelay,
            (None, None) => Route::Relay,
        }
    }

    /// How many packets may go by [`Self::transport`] now. All earlier ones must have left.
    pub fn allowance(&mut self, now: Time) -> usize {
        if let Some(old) = self.handover.switch_to(now, self.route(now)) {
            self.send(now, old, 0);
        }
        self.handover.allowance(now)
    }

    pub fn on_sent(&mut self, now: Time, route: Route, packets: usize) {
        self.handover.on_sent(now, route, packets);
    }

    pub fn awaits_old_path(&self, now: Time) -> bool {
        self.handover.allowance(now) == 0
    }

    /// Of the direct path, even a stale one.
    pub fn direct_address(&self) -> Option<SocketAddr> {
        self.current.map(|path| path.endpoint.address)
    }

    /// Notes a tunnelled packet in either direction.
    pub fn on_data(&mut self, now: Time) {
        self.relayed = self.current.is_none().then(|| RelayedTraffic::after(self.relayed, now));
    }

    pub fn on_invitation(&mut self, now: Time) {
        self.relayed.iter_mut().for_each(|traffic| traffic.on_invitation(now));
    }

    /// `None` unless data has been relayed lately, and there is still no direct path.
    pub fn relayed_traffic(&self, now: Time) -> Option<RelayedTraffic> {
        self.relayed.filter(|traffic| self.current.is_none() && traffic.goes_on(now))
    }

    pub fn mtu(&self) -> u16 {
        self.probed().map_or(MTU, |(_, mtu)| mtu)
    }

    /// The path that gets heartbeats, and its MTU.
    fn probed(&self) -> Option<(Route, u16)> {
        let direct = self.current.map(|path| (Route::Direct(path.endpoint), path.mtu));
        direct.or(self.udp_relay.map(|path| (Route::UdpRelay, path.mtu)))
    }

    /// The round trip of an answer by relay that came after `since`.
    pub fn relay_latency(&self, since: Time) -> Option<Duration> {
        let by_udp = self.udp_relay.map(|path| (path.last_pong, path.latency));
        let mut answers = by_udp.into_iter().chain(self.relay);
        answers.find(|&(last_pong, _)| last_pong >= since).map(|(_, latency)| latency)
    }

    /// Another connection relays now, and what was measured says nothing about its hub.
    pub fn on_new_relay(&mut self) {
        self.pending.retain(|(probe, _)| probe.to != Route::UdpRelay);
        if self.udp_relay.take().is_some() {
            self.probe_now();
        }
    }

    /// Notes a packet in either direction. If that wakes the pair, it says so, and a tick is due.
    pub fn on_traffic(&mut self, now: Time) -> bool {
        let woke = !self.is_active(now);
        if woke {
            self.stale_since = None;
            self.probe_now();
        }
        self.active_until = now + IDLE_TIMEOUT;
        woke
    }

    /// Has the next tick probe everything, as after a change of network.
    pub fn probe_now(&mut self) {
        self.next_discovery = Time::ZERO;
        self.next_heartbeat = Time::ZERO;
        self.failed_discoveries = 0;
    }

    /// One end has another public address, so a path beyond the LAN is stale until it answers again.
    pub fn doubt(&mut self) {
        if self.current.is_some_and(|path| path.endpoint.lan) {
            return;
        }
        self.current = self.current.map(|path| Path { is_doubted: true, ..path });
        self.udp_relay = None;
        // The answers that are on their way say nothing of the new address.
        self.pending.clear();
        self.probe_now();
    }

    pub fn set_candidates(&mut self, mut endpoints: Vec<Endpoint>) {
        endpoints.truncate(MAX_ENDPOINTS);
        if endpoints != self.candidates {
            let is_withdrawn = |endpoint: Endpoint| {
                let has = |all: &[Endpoint]| all.iter().any(|one| one.address == endpoint.address);
                has(&self.candidates) && !has(&endpoints)
            };
            let has_ip = |all: &[Endpoint], ip| all.iter().any(|one| one.address.ip() == ip);
            let is_left = |ip| has_ip(&self.candidates, ip) && !has_ip(&endpoints, ip);
            let in_use = self.current.map(|path| path.endpoint).filter(|endpoint| !endpoint.lan);
            let left = in_use.map(|endpoint| endpoint.address.ip()).filter(|&ip| is_left(ip));
            let is_doubtful = match in_use {
                Some(endpoint) => is_withdrawn(endpoint) || left.is_some(),
                // A peer that moves loses its binding at the hub.
                None => {
                    self.udp_relay.is_some()
                        && self.candidates.iter().any(|one| is_left(one.address.ip()))
                }
            };
            self.former_address =
                left.or(self.former_address).filter(|&ip| !has_ip(&endpoints, ip));
            if is_doubtful {
                self.doubt();
            }
            self.candidates = endpoints;
            self.probe_now();
        }
    }

    /// The probes to send. The caller takes them after each of the calls below.
    pub fn take_probes(&mut self) -> Vec<Probe> {
        std::mem::take(&mut self.outgoing)
    }

    pub fn tick(&mut self, now: Time) {
        if !self.is_active(now) {
            return;
        }
        if self.current.is_some() && self.healthy_path(now).is_none() {
            if self.stale_since.is_none() {
                self.probe_now();
            }
            if now >= *self.stale_since.get_or_insert(now) + STALE_TIMEOUT {
                self.current = None;
                self.stale_since = None;
            }
        }
        if self.udp_relay.is_some() && self.udp_relay(now).is_none() {
            self.udp_relay = None;
            self.probe_now();
        }
        if let Some((route, mtu)) = self.probed()
            && now >= self.next_heartbeat
        {
            self.next_heartbeat = now + HEARTBEAT;
            self.send(now, route, mtu);
        }
        for route in self.handover.awaited(now) {
            self.send(now, route, 0);
        }
        if now < self.next_discovery {
            return;
        }
        self.probe_all(now);
        let interval = match self.healthy_path(now) {
            Some(path) => {
                self.probe_mtu(now, Route::Direct(path.endpoint), path.mtu);
                REDISCOVER
            }
            None => {
                self.send(now, Route::Relay, 0);
                match self.udp_relay {
                    Some(path) => self.probe_mtu(now, Route::UdpRelay, path.mtu),
                    // A direct path gets the first round to itself.
                    None if self.failed_discoveries == 0 => {}
                    None => self.send(now, Route::UdpRelay, 0),
                }
                self.failed_discoveries += 1;
                Duration::from_millis(250 << self.failed_discoveries.min(4))
            }
        };
        self.next_discovery = now + interval.mul_f32(0.75 + self.random.f32() / 4.0);
    }

    /// An authentic ping, which the caller answers by the way that it came.
    pub fn on_ping(&mut self, now: Time, from: Route) {
        let Route::Direct(from) = from else {
            if from == Route::Relay && self.call_answers.allows(now) {
                self.probe_all(now);
            }
            return;
        };
        if !self.candidates.contains(&from) && !self.learned.contains(&from) {
            self.learned.truncate(3);
            self.learned.push_front(from);
        }
        if self.is_better(now, from) && self.reverse_probes.allows(now) {
            self.send(now, Route::Direct(from), 0);
        }
    }

    /// An authentic pong. It counts for the route that its ping went to, wherever it came from.
    pub fn on_pong(&mut self, now: Time, id: u64) {
        self.handover.on_pong(id);
        let at = self.pending.iter().position(|(probe, _)| probe.id == id);
        let Some((probe, sent)) = at.and_then(|at| self.pending.remove(at)) else { return };
        let latency = now.saturating_sub(sent);
        match probe.to {
            Route::Relay => self.relay = Some((now, latency)),
            Route::UdpRelay => self.on_udp_relay_pong(now, probe.size, latency),
            Route::Direct(endpoint) => self.on_direct_pong(now, endpoint, probe.size, latency),
        }
    }

    fn on_udp_relay_pong(&mut self, now: Time, size: u16, latency: Duration) {
        let in_use = self.udp_relay(now);
        if self.healthy_path(now).is_some() || in_use.is_some_and(|path| size < path.mtu) {
            return;
        }
        if size == 0 {
            return self.probe_mtu(now, Route::UdpRelay, 0);
        }
        self.udp_relay = Some(RelayPath { mtu: size, latency, last_pong: now });
        self.current = None;
        self.stale_since = None;
    }

    fn on_direct_pong(&mut self, now: Time, endpoint: Endpoint, size: u16, latency: Duration) {
        let confirms =
            self.current.is_some_and(|path| path.endpoint == endpoint && size >= path.mtu);
        if size == 0 {
            // A LAN's answer may come just after another, and must not be put off by it.
            if self.is_better(now, endpoint) && (self.mtu_probes.allows(now) || endpoint.lan) {
                self.probe_mtu(now, Route::Direct(endpoint), 0);
            }
        } else if confirms || self.is_better(now, endpoint) {
            self.current =
                Some(Path { endpoint, mtu: size, latency, last_pong: now, is_doubted: false });
            self.udp_relay = None;
            self.stale_since = None;
        }
    }

    fn is_better(&self, now: Time, endpoint: Endpoint) -> bool {
        let is_former = |endpoint: Endpoint| self.former_address == Some(endpoint.address.ip());
        self.healthy_path(now).is_none_or(|path| {
            (endpoint.lan && !path.endpoint.lan)
                || (is_former(path.endpoint) && !is_former(endpoint))
        })
    }

    fn probe_all(&mut self, now: Time) {
        let known = self.candidates.iter().chain(&self.learned).copied();
        let better: Vec<_> = known.filter(|&endpoint| self.is_better(now, endpoint)).collect();
        for endpoint in better {
            self.send(now, Route::Direct(endpoint), 0);
        }
    }

    /// The largest goes first, so that it is also the first to be answered.
    fn probe_mtu(&mut self, now: Time, to: Route, above: u16) {
        for size in SIZES.into_iter().filter(|&size| size > above) {
            self.send(now, to, size);
        }
    }

    fn send(&mut self, now: Time, to: Route, size: u16) {
        self.pending.retain(|&(_, sent)| now < sent + PROBE_TIMEOUT);
        if self.pending.len() == MAX_PROBES {
            self.pending.pop_front();
        }
        let probe = Probe { to, id: self.random.u64(..), size };
        self.handover.on_probe_sent(to, probe.id);
        self.pending.push_back((probe, now));
        self.outgoing.push(probe);
    }
}
