//! Birthday probing, for one peer at a time. `mesh::birthday` has the rules and the budget.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mesh::birthday::{self, Backoff, Side};
use mesh::nat::Nat;
use tokio::net::UdpSocket;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use crate::plane::io::Udp;
use crate::plane::{self, Plane};
use crate::state::NodeState;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// Each socket that has won takes a thread.
const MAX_OWN_SOCKETS: usize = 32;
/// The sockets open their ports one after the other, and again before a router forgets them.
const STAGGER: Duration = Duration::from_millis(4);
const REFRESH: Duration = Duration::from_secs(10);
/// The time for a path to be measured, once a probe has got through.
const SETTLING: Duration = Duration::from_secs(3);

struct Attempt<'a> {
    plane: &'a Arc<Plane>,
    name: String,
    peer: Ipv4Addr,
    side: Side,
    public: SocketAddr,
}

pub async fn run(state: &NodeState) -> ! {
    let mut backoffs = BTreeMap::<Ipv4Addr, Backoff>::new();
    let mut own_sockets = Vec::<Weak<dyn Udp>>::new();
    loop {
        sleep(LOOK_INTERVAL).await;
        own_sockets.retain(|socket| socket.strong_count() > 0);
        let now = state.plane.now();
        let may_try = |peer| backoffs.get(&peer).is_none_or(|backoff| backoff.is_over(now));
        let Some(attempt) = next_attempt(state, may_try) else { continue };
        if own_sockets.len() >= MAX_OWN_SOCKETS {
            continue;
        }
        match attempt.side {
            Side::Easy => attempt.probe_ports().await,
            Side::Hard => match attempt.open_ports().await {
                Ok(socket) => own_sockets.extend(socket),
                Err(error) => tracing::warn!("cannot open the sockets for port probing: {error}"),
            },
        }
        let found = attempt.has_found_path().await;
        let outcome = if found { "found a" } else { "found no" };
        tracing::info!("port probing has {outcome} direct path to {}", attempt.name);
        let backoff = backoffs.entry(attempt.peer).or_default();
        backoff.on_attempt_ended(state.plane.now(), attempt.side, found);
    }
}

fn next_attempt(state: &NodeState, may_try: impl Fn(Ipv4Addr) -> bool) -> Option<Attempt<'_>> {
    let own = state.reachability.borrow().candidates();
    if !matches!(own.nat, Nat::Easy | Nat::Hard) {
        return None;
    }
    let map = state.map.borrow();
    let mut attempts = map.iter().filter_map(|(&peer, known)| {
        let (side, public) = birthday::pairing(&own, &known.candidates)?;
        let is_due = may_try(peer)
            && state.enrolment.network.allows_endpoint(public)
            && !state.plane.is_lan(public)
            && is_wanted(&state.plane, peer, side);
        is_due.then(|| Attempt {
            plane: &state.plane,
            name: known.member.name.clone(),
            peer,
            side,
            public,
        })
    });
    attempts.next()
}

fn is_wanted(plane: &Plane, peer: Ipv4Addr, side: Side) -> bool {
    let relayed = plane.path_status(peer, plane.now()).and_then(|status| status.relayed);
    relayed.is_some_and(|traffic| traffic.calls_for(side, plane.now()))
}

impl Attempt<'_> {
    fn is_wanted(&self) -> bool {
        is_wanted(self.plane, self.peer, self.side)
    }

    /// The easy side. A probe that gets through is answered like any other, and so becomes the path.
    async fn probe_ports(&self) {
        let Some(ping) = self.plane.ping_for(self.peer) else { return };
        let mut pace = interval(birthday::PROBE_INTERVAL);
        pace.set_missed_tick_behavior(MissedTickBehavior::Skip);
        for port in birthday::ports(&mut fastrand::Rng::new()) {
            pace.tick().await;
            if !self.is_wanted() {
                return;
            }
            self.plane.send_datagram((self.public.ip(), port).into(), &ping);
        }
    }

    /// The hard side. It gives the socket that has won, which now belongs to the data plane.
    async fn open_ports(&self) -> io::Result<Option<Weak<dyn Udp>>> {
        let Some(ping) = self.plane.ping_for(self.peer) else { return Ok(None) };
        let mut sockets = FuturesUnordered::new();
        for number in 0..birthday::SOCKETS as u32 {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
            sockets.push(self.until_reached(socket, STAGGER * number, &ping));
        }
        let invite = async {
            while self.is_wanted() {
                sleep(birthday::INVITATION_INTERVAL).await;
                self.plane.invite(self.peer);
            }
        };
        let winner = tokio::select! {
            winner = sockets.next() => winner,
            _ = timeout(birthday::ATTEMPT, invite) => None,
        };
        let adopt = |socket: UdpSocket| {
            plane::adopt_socket(self.plane, self.peer, self.public, socket.into_std()?)
        };
        winner.map(adopt).transpose()
    }

    async fn until_reached(&self, socket: UdpSocket, delay: Duration, ping: &[u8]) -> UdpSocket {
        sleep(delay).await;
        let mut refresh = interval(REFRESH);
        let mut datagram = [0; 64];
        loop {
            tokio::select! {
                _ = refresh.tick() => drop(socket.send_to(ping, self.public).await),
                Ok((length, from)) = socket.recv_from(&mut datagram) => {
                    if from == self.public && self.plane.is_probe_from(self.peer, &datagram[..length]) {
                        return socket;
                    }
                }
            }
        }
    }

    async fn has_found_path(&self) -> bool {
        let direct = || self.plane.path_status(self.peer, self.plane.now())?.direct;
        let found = async {
            while direct().is_none_or(|path| path.endpoint.address.ip() != self.public.ip()) {
                sleep(LOOK_INTERVAL / 5).await;
            }
        };
        timeout(SETTLING, found).await.is_ok()
    }
}
