//! One peer: its tunnel, which is made on first use, and the path that the tunnel takes.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use mesh::map::Member;
use mesh::path::{Endpoint, Paths, Route, Time};
use mesh::probe::{Kind, Seal, sender_of};

use super::io::Socket;
use super::table::Relay;
use super::tunnel::Tunnel;
use super::{Plane, Standing};
use crate::drops::Reason;
use crate::lock;

/// WireGuard's sessions have all expired well before this.
const FORGET: Duration = Duration::from_secs(300);

pub struct Peer {
    pub member: Member,
    /// The upper 24 bits of our WireGuard session numbers with this peer.
    pub index: u32,
    seal: OnceLock<Seal>,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    endpoints: Vec<Endpoint>,
    relay: Option<Relay>,
    live: Option<Box<Live>>,
}

pub struct Live {
    pub tunnel: Tunnel,
    pub paths: Paths,
    used: Time,
}

/// The ways out to one peer.
pub struct Exit<'a> {
    plane: &'a Plane,
    pub socket: &'a Socket,
    relay: Option<&'a Relay>,
}

impl Exit<'_> {
    /// With `stride`, `contents` is a run of datagrams of that size.
    pub fn send(&self, route: Route, contents: &[u8], stride: Option<usize>) {
        if let Route::Direct(to) | Route::Both(to) = route
            && !self.socket.send(to, contents, stride)
        {
            self.plane.drops.count(Reason::NoPath);
        }
        match (route, self.relay) {
            (Route::Direct(_), _) | (Route::Both(_), None) => {}
            (Route::Relay, None) => self.plane.drops.count(Reason::NoPath),
            (_, Some(Relay { outbox, label })) => {
                let refused = contents
                    .chunks(stride.unwrap_or(usize::MAX))
                    .filter(|one| !outbox.packet(*label, one));
                refused.for_each(|_| self.plane.drops.count(Reason::QueueFull));
            }
        }
    }

    /// Answers by the way that a datagram came: from an address, or else by relay.
    pub fn answer(&self, from: Option<SocketAddr>, contents: &[u8]) {
        self.send(from.map_or(Route::Relay, Route::Direct), contents, None);
    }
}

impl State {
    pub fn live<'a>(
        &'a mut self,
        plane: &'a Plane,
        peer: &Peer,
        socket: &'a Socket,
        now: Time,
    ) -> (&'a mut Live, Exit<'a>) {
        let live = self.live.get_or_insert_with(|| {
            let mut paths = Paths::new(u64::from_ne_bytes(crate::random()));
            paths.announce(self.endpoints.clone());
            plane.woken.notify_one();
            Box::new(Live {
                tunnel: Tunnel::new(
                    &plane.secret,
                    &peer.member.key,
                    peer.index,
                    plane.limiter.clone(),
                ),
                paths,
                used: now,
            })
        });
        (live, Exit { plane, socket, relay: self.relay.as_ref() })
    }
}

impl Live {
    pub fn traffic(&mut self, peer: &Peer, exit: &Exit<'_>, now: Time) {
        self.used = now;
        if self.paths.traffic(now) {
            self.paths.tick(now);
            self.send_probes(peer, exit);
            exit.plane.woken.notify_one();
        }
    }

    fn send_probes(&mut self, peer: &Peer, exit: &Exit<'_>) {
        for probe in self.paths.take_probes() {
            let kind = if probe.to.is_some() { Kind::Ping } else { Kind::Call };
            let datagram =
                peer.probe(exit.plane, kind, probe.id, usize::from(probe.size) + mesh::OVERHEAD);
            // A probe that cannot be sent is an answer in itself, and no loss to count.
            match (probe.to, exit.relay) {
                (Some(endpoint), _) => _ = exit.socket.send(endpoint.address, &datagram, None),
                (None, Some(Relay { outbox, label })) => _ = outbox.packet(*label, &datagram),
                (None, None) => {}
            }
        }
    }
}

impl Peer {
    pub fn new(member: Member, index: u32) -> Self {
        Self { member, index, seal: OnceLock::new(), state: Mutex::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn is_online(&self) -> bool {
        self.lock().relay.is_some()
    }

    pub fn update(&self, endpoints: Vec<Endpoint>, relay: Option<Relay>) {
        let state = &mut *self.lock();
        if let Some(live) = &mut state.live {
            live.paths.announce(endpoints.clone());
            if state.relay.is_none() && relay.is_some() {
                live.paths.hurry();
                live.tunnel.hurry(Time::ZERO);
            }
        }
        (state.endpoints, state.relay) = (endpoints, relay);
    }

    fn seal(&self, plane: &Plane) -> &Seal {
        self.seal.get_or_init(|| {
            Seal::new(plane.secret.diffie_hellman(&self.member.key.0.into()).as_bytes())
        })
    }

    fn probe(&self, plane: &Plane, kind: Kind, id: u64, length: usize) -> Vec<u8> {
        self.seal(plane).encode(kind, sender_of(&plane.own.key), id, length)
    }

    /// `from` is `None` for a probe that came by relay.
    pub fn on_probe(
        &self,
        plane: &Plane,
        socket: &Socket,
        now: Time,
        from: Option<Endpoint>,
        datagram: &[u8],
    ) {
        let Some((kind, id)) = self.seal(plane).decode(datagram) else {
            return plane.drops.count(Reason::Unauthenticated);
        };
        let mut state = self.lock();
        let (live, exit) = state.live(plane, self, socket, now);
        if kind == Kind::Pong {
            let before = live.paths.route(now);
            live.paths.on_pong(now, id);
            if live.paths.route(now) != before {
                live.tunnel.hurry(now);
            }
        } else {
            exit.answer(from.map(|from| from.address), &self.probe(plane, Kind::Pong, id, 0));
            live.paths.on_ping(now, from);
            if !live.tunnel.has_session() {
                live.tunnel.expect_session(now);
                live.traffic(self, &exit, now);
            }
        }
        live.send_probes(self, &exit);
    }

    pub fn wake(&self, plane: &Plane) {
        let (mut state, now) = (self.lock(), plane.now());
        let (live, exit) = state.live(plane, self, plane.socket(), now);
        live.paths.hurry();
        live.traffic(self, &exit, now);
    }

    /// Says how soon it wants the next tick, if at all.
    pub fn tick(&self, plane: &Plane) -> Option<Duration> {
        let (mut state, now) = (self.lock(), plane.now());
        state.live.take_if(|live| now > live.used + FORGET);
        state.live.as_ref()?;
        let (live, exit) = state.live(plane, self, plane.socket(), now);
        live.paths.tick(now);
        live.send_probes(self, &exit);
        let (route, active) = (live.paths.route(now), live.paths.is_active(now));
        live.tunnel.tick(now, active, |datagram| exit.send(route, datagram, None));
        Some(Duration::from_millis(if active { 100 } else { 1000 }))
    }

    pub fn standing(&self, now: Time, since: Time) -> Standing {
        let state = self.lock();
        let paths = state.live.as_ref().map(|live| &live.paths);
        Standing {
            active: paths.is_some_and(|paths| paths.is_active(now)),
            path: paths.and_then(|paths| paths.trusted(now)),
            relay_latency: paths.and_then(|paths| paths.relay_latency(since)),
        }
    }
}
