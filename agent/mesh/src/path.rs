//! Chooses the path to one peer: the relay at first, then the best endpoint that answers.
//!
//! Only an answer to our own probe makes a path count, so a path that works one way is never used.
//! Heartbeats are as large as the packets that the path is trusted with. When its MTU shrinks it
//! falls silent like any broken path, and is measured again.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use crate::MTU;
use crate::map::MAX_ENDPOINTS;

/// Probing stops this long after the last packet.
const IDLE: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// After this much silence, packets go by relay too. TCP resends at about 1.5 s and 3 s, and then
/// not until 6 s, so the switch has to come clearly before the third second.
const DOUBT: Duration = Duration::from_secs(2);
/// How long a path in doubt is kept.
const GIVE_UP: Duration = Duration::from_secs(4);
/// How often a working path is checked for a LAN beside it, or a larger MTU.
const IMPROVE: Duration = Duration::from_secs(15);
/// The least time between reactions to a peer's probes.
const REACT: Duration = Duration::from_millis(200);
const PROBE_LIFE: Duration = Duration::from_secs(5);
const MAX_PROBES: usize = 256;
/// What fits in links of 1,500, 1,460, 1,450, 1,400 and 1,280 bytes, over IPv4 or IPv6.
const SIZES: [u16; 7] = [MTU, 1400, 1380, 1340, 1320, 1280, 1200];

/// A time, as the distance from any fixed moment.
pub type Time = Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Relay,
    Direct(SocketAddr),
    Both(SocketAddr),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// It is on one of this machine's own networks.
    pub lan: bool,
}

/// A probe for the caller to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Probe {
    /// `None` is a call by relay.
    pub to: Option<Endpoint>,
    pub id: u64,
    /// The size of the tunnelled packet that it stands for, or 0 for the least.
    pub size: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Path {
    pub endpoint: Endpoint,
    pub mtu: u16,
    pub latency: Duration,
    heard: Time,
}

pub struct Paths {
    announced: Vec<Endpoint>,
    /// Where the peer's own probes came from, which is all that is known of a hard NAT's port.
    learned: VecDeque<Endpoint>,
    current: Option<Path>,
    doubted: Option<Time>,
    /// The time of the last answer by relay, and how long it took.
    relay: Option<(Time, Duration)>,
    active_until: Time,
    next_heartbeat: Time,
    next_round: Time,
    rounds: u32,
    /// When we last answered a call, probed back, and measured.
    reacted: [Option<Time>; 3],
    unanswered: VecDeque<(Probe, Time)>,
    outgoing: Vec<Probe>,
    random: fastrand::Rng,
}

impl Paths {
    pub fn new(seed: u64) -> Self {
        Self {
            announced: Vec::new(),
            learned: VecDeque::new(),
            current: None,
            doubted: None,
            relay: None,
            active_until: Time::ZERO,
            next_heartbeat: Time::ZERO,
            next_round: Time::ZERO,
            rounds: 0,
            reacted: [None; 3],
            unanswered: VecDeque::new(),
            outgoing: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn is_active(&self, now: Time) -> bool {
        now < self.active_until
    }

    /// The direct path, unless it is in doubt.
    pub fn trusted(&self, now: Time) -> Option<Path> {
        self.current.filter(|path| now.saturating_sub(path.heard) < DOUBT)
    }

    pub fn route(&self, now: Time) -> Route {
        match (self.trusted(now), self.current) {
            (Some(path), _) => Route::Direct(path.endpoint.address),
            (None, Some(path)) => Route::Both(path.endpoint.address),
            (None, None) => Route::Relay,
        }
    }

    pub fn mtu(&self) -> u16 {
        self.current.map_or(MTU, |path| path.mtu)
    }

    /// The round trip of an answer by relay that came after `since`.
    pub fn relay_latency(&self, since: Time) -> Option<Duration> {
        self.relay.filter(|&(heard, _)| heard >= since).map(|(_, latency)| latency)
    }

    /// Notes a packet in either direction. If that wakes the pair, it says so, and a tick is due.
    pub fn traffic(&mut self, now: Time) -> bool {
        let woke = !self.is_active(now);
        if woke {
            self.doubted = None;
            self.hurry();
        }
        self.active_until = now + IDLE;
        woke
    }

    /// Has the next tick probe everything, as after a change of network.
    pub fn hurry(&mut self) {
        (self.next_round, self.next_heartbeat, self.rounds) = (Time::ZERO, Time::ZERO, 0);
    }

    pub fn announce(&mut self, mut endpoints: Vec<Endpoint>) {
        endpoints.truncate(MAX_ENDPOINTS);
        if endpoints != self.announced {
            self.announced = endpoints;
            self.hurry();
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
        if self.current.is_some() && self.trusted(now).is_none() {
            if self.doubted.is_none() {
                self.hurry();
            }
            if now >= *self.doubted.get_or_insert(now) + GIVE_UP {
                (self.current, self.doubted) = (None, None);
            }
        }
        if let Some(path) = self.current.filter(|_| now >= self.next_heartbeat) {
            self.next_heartbeat = now + HEARTBEAT;
            self.send(now, Some(path.endpoint), path.mtu);
        }
        if now < self.next_round {
            return;
        }
        self.probe_all(now);
        let pause = match self.trusted(now) {
            Some(path) => {
                self.measure(now, path.endpoint, path.mtu);
                IMPROVE
            }
            None => {
                self.send(now, None, 0);
                self.rounds += 1;
                Duration::from_millis(250 << self.rounds.min(4))
            }
        };
        self.next_round = now + pause.mul_f32(0.75 + self.random.f32() / 4.0);
    }

    /// An authentic ping, which the caller answers. `from` is `None` for a call by relay.
    pub fn on_ping(&mut self, now: Time, from: Option<Endpoint>) {
        let Some(from) = from else {
            if self.may_react(0, now) {
                self.probe_all(now);
            }
            return;
        };
        if !self.announced.contains(&from) && !self.learned.contains(&from) {
            self.learned.truncate(3);
            self.learned.push_front(from);
        }
        if self.would_take(now, from) && self.may_react(1, now) {
            self.send(now, Some(from), 0);
        }
    }

    /// An authentic pong. It counts for the endpoint that its ping went to, wherever it came from.
    pub fn on_pong(&mut self, now: Time, id: u64) {
        let at = self.unanswered.iter().position(|(probe, _)| probe.id == id);
        let Some((probe, sent)) = at.and_then(|at| self.unanswered.remove(at)) else { return };
        let latency = now.saturating_sub(sent);
        let Some(endpoint) = probe.to else {
            self.relay = Some((now, latency));
            return;
        };
        let confirms =
            self.current.is_some_and(|path| path.endpoint == endpoint && probe.size >= path.mtu);
        if probe.size == 0 {
            // A LAN's answer may come just after another, and must not be put off by it.
            if self.would_take(now, endpoint) && (self.may_react(2, now) || endpoint.lan) {
                self.measure(now, endpoint, 0);
            }
        } else if confirms || self.would_take(now, endpoint) {
            (self.current, self.doubted) =
                (Some(Path { endpoint, mtu: probe.size, latency, heard: now }), None);
        }
    }

    fn would_take(&self, now: Time, endpoint: Endpoint) -> bool {
        self.trusted(now).is_none_or(|path| endpoint.lan && !path.endpoint.lan)
    }

    fn may_react(&mut self, reaction: usize, now: Time) -> bool {
        let free = self.reacted[reaction].is_none_or(|last| now >= last + REACT);
        if free {
            self.reacted[reaction] = Some(now);
        }
        free
    }

    fn probe_all(&mut self, now: Time) {
        let known = self.announced.iter().chain(&self.learned).copied();
        for endpoint in known.filter(|&endpoint| self.would_take(now, endpoint)).collect::<Vec<_>>()
        {
            self.send(now, Some(endpoint), 0);
        }
    }

    /// The largest goes first, so that it is also the first to be answered.
    fn measure(&mut self, now: Time, endpoint: Endpoint, above: u16) {
        for size in SIZES.into_iter().filter(|&size| size > above) {
            self.send(now, Some(endpoint), size);
        }
    }

    fn send(&mut self, now: Time, to: Option<Endpoint>, size: u16) {
        self.unanswered.retain(|&(_, sent)| now < sent + PROBE_LIFE);
        if self.unanswered.len() == MAX_PROBES {
            self.unanswered.pop_front();
        }
        let probe = Probe { to, id: self.random.u64(..), size };
        self.unanswered.push_back((probe, now));
        self.outgoing.push(probe);
    }
}
