//! One peer: its tunnel, which is made on first use, and the path that the tunnel takes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use mesh::birthday::RelayedTraffic;
use mesh::features::Features;
use mesh::map::{Member, Role};
use mesh::path::{Endpoint, Path, PathSelector, RelayPath, Route, Time, Transport};
use mesh::probe::{ProbeKey, ProbeKind, key_prefix};

use super::context::Context;
use super::egress::{Deferred, Egress, OwnSocket, Relay, Ways};
use super::io::{Datagrams, Udp};
use super::send_queue::SendQueue;
use super::udp_relay::UdpRelay;
use super::wireguard::WireGuard;
use crate::drops::Reason;
use crate::lock;

/// An unused tunnel is dropped after this long. WireGuard's sessions have all expired well before.
const TUNNEL_EXPIRY: Duration = Duration::from_secs(300);
const ACTIVE_TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// A socket of its own has this long to become the path.
const OWN_SOCKET_TRIAL: Duration = Duration::from_secs(10);
/// Packets wait this long for a connection to a hub that has just ended to be made again.
const RECONNECT_WAIT: Duration = Duration::from_secs(1);
/// So many full packets are about one write to the relay over TCP.
const RELAY_BURST: usize = crate::outbox::BATCH_BYTES / mesh::MTU as usize;

pub struct TunnelPeer {
    pub member: Member,
    /// The upper 24 bits of our WireGuard session numbers with this peer.
    pub index: u32,
    probe_key: OnceLock<Box<ProbeKey>>,
    /// Whether the state has a relay, for routing to read without the lock.
    has_relay: AtomicBool,
    state: Mutex<PeerState>,
    /// Its lock is never held together with the other.
    pub queue: Mutex<SendQueue>,
}

#[derive(Default)]
struct PeerState {
    endpoints: Vec<Endpoint>,
    features: Features,
    ways: Ways,
    connection: Option<Box<Connection>>,
}

struct Connection {
    wireguard: WireGuard,
    paths: PathSelector,
    last_used: Time,
    awaits_relay_until: Time,
}

/// How traffic to a peer goes right now.
pub struct PathStatus {
    pub active: bool,
    pub direct: Option<Path>,
    pub udp_relay: Option<RelayPath>,
    pub relay_latency: Option<Duration>,
    pub relayed: Option<RelayedTraffic>,
}

/// The way by which a probe has come.
#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    Relay,
    UdpRelay(&'a UdpRelay),
    Direct(Endpoint),
}

impl Arrival<'_> {
    fn route(self) -> Route {
        match self {
            Self::Relay => Route::Relay,
            Self::UdpRelay(_) => Route::UdpRelay,
            Self::Direct(endpoint) => Route::Direct(endpoint),
        }
    }
}

/// A peer's connection while its mutex is held. It has no socket, so nothing can be sent yet.
pub struct Locked<'a> {
    pub wireguard: &'a mut WireGuard,
    pub paths: &'a mut PathSelector,
    pub features: Features,
    pub ways: &'a Ways,
    pub deferred: &'a mut Deferred,
    pub now: Time,
    last_used: &'a mut Time,
    awaits_relay: bool,
    peer: &'a TunnelPeer,
    context: &'a Context,
}

impl Locked<'_> {
    /// Notes a tunnelled packet in either direction.
    pub fn on_data(&mut self) {
        self.on_traffic();
        self.paths.on_data(self.now);
    }

    /// How many packets may leave the queue now. With none, the context's `wake_held` will say when
    /// to ask again.
    pub fn allowance(&mut self) -> usize {
        let allowance = self.paths.allowance(self.now);
        self.queue_probes();
        match (self.paths.transport(self.now), &self.ways.relay) {
            (Transport::Relay, Some(Relay { outbox, label, .. })) => {
                let has_room = outbox.wants_more(*label, &self.context.wake_held);
                if has_room { allowance.min(RELAY_BURST) } else { 0 }
            }
            (Transport::Relay | Transport::Both(_), None) if self.awaits_relay => 0,
            _ => allowance,
        }
    }

    fn on_traffic(&mut self) {
        *self.last_used = self.now;
        if self.paths.on_traffic(self.now) {
            self.paths.tick(self.now);
            self.queue_probes();
            self.context.wake_timers.notify_one();
        }
    }

    fn queue_probes(&mut self) {
        for probe in self.paths.take_probes() {
            let kind = if probe.to == Route::Relay { ProbeKind::Call } else { ProbeKind::Ping };
            self.deferred.has_call |= kind == ProbeKind::Call;
            let length = usize::from(probe.size) + mesh::OVERHEAD;
            let datagram = self.peer.encode_probe(self.context, kind, probe.id, length);
            self.deferred.push_probe(probe.to.transport(), datagram);
        }
    }
}

impl TunnelPeer {
    pub fn new(context: &Context, member: Member, index: u32) -> Self {
        Self {
            member,
            index,
            probe_key: OnceLock::new(),
            has_relay: AtomicBool::default(),
            state: Mutex::default(),
            queue: SendQueue::new(context.queued_bytes.clone()).into(),
        }
    }

    pub fn has_relay(&self) -> bool {
        self.has_relay.load(Relaxed)
    }

    pub fn update(
        &self,
        now: Time,
        endpoints: Vec<Endpoint>,
        features: Features,
        relay: Option<Relay>,
    ) {
        let state = &mut *lock(&self.state);
        if let Some(connection) = &mut state.connection {
            connection.paths.set_candidates(endpoints.clone());
            let identity = |relay: &Relay| Arc::as_ptr(&relay.outbox);
            if state.ways.relay.as_ref().map(identity) != relay.as_ref().map(identity) {
                connection.paths.on_new_relay();
            }
            if state.ways.relay.is_none() && relay.is_some() {
                connection.paths.probe_now();
                connection.wireguard.retry_soon(Time::ZERO);
            }
            if state.ways.relay.is_some() && relay.is_none() {
                connection.awaits_relay_until = now + RECONNECT_WAIT;
            }
        }
        self.has_relay.store(relay.is_some(), Relaxed);
        state.endpoints = endpoints;
        state.features = features;
        state.ways.relay = relay;
    }

    pub fn set_own_socket(&self, socket: OwnSocket) {
        lock(&self.state).ways.own_socket = Some(socket);
    }

    pub fn doubt_path(&self) {
        if let Some(connection) = &mut lock(&self.state).connection {
            connection.paths.doubt();
        }
    }

    /// Runs `action` under the peer's mutex, and then sends what it has deferred.
    pub fn with_connection<T>(
        &self,
        context: &Context,
        udp: &dyn Udp,
        now: Time,
        action: impl FnOnce(&mut Locked<'_>) -> T,
    ) -> T {
        self.run_locked(lock(&self.state), context, udp, now, action)
    }

    fn run_locked<T>(
        &self,
        mut guard: MutexGuard<'_, PeerState>,
        context: &Context,
        udp: &dyn Udp,
        now: Time,
        action: impl FnOnce(&mut Locked<'_>) -> T,
    ) -> T {
        let PeerState { endpoints, features, ways, connection } = &mut *guard;
        let connection = connection.get_or_insert_with(|| self.connect(context, endpoints, now));
        let Connection { wireguard, paths, last_used, awaits_relay_until } = &mut **connection;
        let mut deferred = Deferred::default();
        let outcome = action(&mut Locked {
            features: *features,
            ways,
            deferred: &mut deferred,
            peer: self,
            wireguard,
            paths,
            now,
            last_used,
            awaits_relay: now < *awaits_relay_until,
            context,
        });
        if !deferred.is_empty() {
            let ways = &ways.clone();
            drop(guard);
            if deferred.has_call && self.member.role == Role::Node {
                context.udp_relays.bind(udp, now);
            }
            deferred.send(&Egress { udp, ways, drops: &context.drops, now });
        }
        outcome
    }

    fn connect(&self, context: &Context, endpoints: &[Endpoint], now: Time) -> Box<Connection> {
        let mut paths = PathSelector::new(u64::from_ne_bytes(crate::random()));
        paths.set_candidates(endpoints.to_vec());
        let limiter = context.limiter.clone();
        let wireguard = WireGuard::new(&context.secret, &self.member.key, self.index, limiter);
        context.wake_timers.notify_one();
        Box::new(Connection { wireguard, paths, last_used: now, awaits_relay_until: now })
    }

    fn probe_key(&self, context: &Context) -> &ProbeKey {
        self.probe_key.get_or_init(|| {
            let shared = context.secret.diffie_hellman(&self.member.key.0.into());
            Box::new(ProbeKey::new(shared.as_bytes()))
        })
    }

    pub fn has_sent(&self, context: &Context, datagram: &[u8]) -> bool {
        // Both directions share the key, so one of ours could be sent back to us.
        mesh::probe::claimed_sender(datagram) == Some(key_prefix(&self.member.key))
            && self.probe_key(context).decode(datagram).is_some()
    }

    pub fn encode_probe(
        &self,
        context: &Context,
        kind: ProbeKind,
        id: u64,
        length: usize,
    ) -> Vec<u8> {
        self.probe_key(context).encode(kind, key_prefix(&context.own.key), id, length)
    }

    pub fn on_probe(
        &self,
        context: &Context,
        udp: &dyn Udp,
        now: Time,
        by: Arrival<'_>,
        datagram: &[u8],
    ) {
        let Some((kind, id)) = self.probe_key(context).decode(datagram) else {
            return context.drops.count(Reason::Unauthenticated);
        };
        if kind == ProbeKind::Invitation {
            return self
                .with_connection(context, udp, now, |locked| locked.paths.on_invitation(now));
        }
        let pong = || self.encode_probe(context, ProbeKind::Pong, id, 0);
        // The peer may have chosen another hub than this machine has.
        if let Arrival::UdpRelay(hub) = by
            && kind != ProbeKind::Pong
        {
            hub.send(udp, now, self.member.address, Datagrams::one(&pong()));
        }
        self.with_connection(context, udp, now, |locked| {
            if kind == ProbeKind::Pong {
                let before = locked.paths.transport(now);
                let was_held = locked.paths.awaits_old_path(now);
                locked.paths.on_pong(now, id);
                if was_held || locked.paths.transport(now) != before {
                    context.wake_held.notify_one();
                }
                if locked.paths.transport(now) != before {
                    locked.wireguard.retry_soon(now);
                }
            } else {
                if by.route() != Route::UdpRelay {
                    locked.deferred.push(by.route().transport(), &pong());
                }
                locked.deferred.has_call |= kind == ProbeKind::Call;
                locked.paths.on_ping(now, by.route());
                if !locked.wireguard.has_session() {
                    locked.wireguard.expect_session(now);
                    locked.on_traffic();
                }
            }
            locked.queue_probes();
        });
    }

    pub fn probe_now(&self, context: &Context, udp: &dyn Udp) {
        self.with_connection(context, udp, context.now(), |locked| {
            locked.paths.probe_now();
            locked.on_traffic();
        });
    }

    /// Says how soon it wants the next tick, if at all.
    pub fn tick(&self, context: &Context, udp: &dyn Udp) -> Option<Duration> {
        let mut state = lock(&self.state);
        let now = context.now();
        state.connection.take_if(|connection| now > connection.last_used + TUNNEL_EXPIRY);
        let direct = state.connection.as_ref().and_then(|it| it.paths.direct_address());
        state
            .ways
            .own_socket
            .take_if(|own| direct != Some(own.to) && now > own.since + OWN_SOCKET_TRIAL);
        state.connection.as_ref()?;
        Some(self.run_locked(state, context, udp, now, |locked| {
            locked.paths.tick(now);
            locked.queue_probes();
            let transport = locked.paths.transport(now);
            let active = locked.paths.is_active(now);
            locked
                .wireguard
                .tick(now, active, |datagram| locked.deferred.push(transport, datagram));
            if active { ACTIVE_TICK } else { IDLE_TICK }
        }))
    }

    pub fn path_status(&self, now: Time, since: Time) -> PathStatus {
        let state = lock(&self.state);
        let paths = state.connection.as_ref().map(|connection| &connection.paths);
        PathStatus {
            active: paths.is_some_and(|paths| paths.is_active(now)),
            direct: paths.and_then(|paths| paths.healthy_path(now)),
            udp_relay: paths.and_then(|paths| paths.udp_relay(now)),
            relay_latency: paths.and_then(|paths| paths.relay_latency(since)),
            relayed: paths.and_then(|paths| paths.relayed_traffic(now)),
        }
    }
}
