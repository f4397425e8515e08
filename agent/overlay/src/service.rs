//! `nodegraft-overlay.service`. It has no privilege: systemd hands it the enrolment on standard
//! input and its sockets as descriptors, and root has made the interface.

use std::cell::RefCell;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use listenfd::ListenFd;
use mesh::frame::{Frame, Message};
use mesh::map::{Peer, Whereabouts};
use model::{Problem, Result, paths};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::control;
use crate::enrolment::{self, Enrolment};
use crate::link::{self, Failure, Link};
use crate::locator::{self, Location};
use crate::peers::{self, Hub, Map, Session};
use crate::plane::{Inbound, Plane, Stun};
use crate::wire::Outbox;

/// How long a hub may be quiet before it is pinged: with traffic, and without.
const QUIET: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
/// How long it then has to answer.
const ANSWER: Duration = Duration::from_secs(5);

pub(crate) struct Service {
    pub enrolment: Enrolment,
    pub plane: Arc<Plane>,
    pub hubs: RefCell<Vec<Hub>>,
    pub map: watch::Sender<Map>,
    /// Its receivers also hear of a look that found nothing new.
    pub location: watch::Sender<Location>,
    pub relocate: Notify,
    port: u16,
}

/// `ready` is called once packets flow. It does not wait for a hub.
pub async fn run(ready: impl FnOnce()) -> Result<()> {
    let misused = |cause: &str| {
        Problem::new(
            "cannot run the overlay",
            cause,
            "Start it with `systemctl start nodegraft-overlay`.",
        )
    };
    let enrolment: Option<Enrolment> = serde_json::from_reader(std::io::stdin().take(1 << 20)).ok();
    let enrolment = enrolment.filter(|enrolment| enrolment.format <= enrolment::FORMAT);
    let enrolment =
        enrolment.ok_or_else(|| misused("standard input holds no enrolment that it can read"))?;
    let (mut passed, mut sockets, mut listener) = (ListenFd::from_env(), Vec::new(), None);
    for at in 0..passed.len() {
        match passed.take_udp_socket(at) {
            Ok(socket) => sockets.extend(socket),
            Err(_) => listener = passed.take_unix_listener(at).ok().flatten(),
        }
    }
    let port =
        sockets.first().and_then(|socket| socket.local_addr().ok()).map(|address| address.port());
    let (port, listener) =
        port.zip(listener).ok_or_else(|| misused("systemd has passed it no sockets"))?;

    let (sender, answers) = mpsc::channel(16);
    let (member, network) = (enrolment.member.clone(), enrolment.network.clone());
    let plane = Plane::start(
        paths::INTERFACE,
        sockets,
        &enrolment.keys.wireguard,
        member,
        network,
        Stun::Ask(sender),
    )?;
    let hubs = enrolment.hubs.iter().map(|address| Hub {
        address: address.clone(),
        session: None,
        failure: None,
    });
    let local = locator::local_endpoints(&enrolment.network, port);
    let service = Service {
        hubs: RefCell::new(hubs.collect()),
        map: watch::Sender::new(peers::load()),
        location: watch::Sender::new(Location { local, ..Location::default() }),
        relocate: Notify::new(),
        enrolment,
        plane,
        port,
    };
    service.publish();
    tracing::info!(
        "the overlay is up at {}, with {} saved peers",
        service.enrolment.member.address,
        service.map.borrow().len()
    );
    ready();
    tokio::select! {
        _ = join_all((0..service.enrolment.hubs.len()).map(|number| service.stay_connected(number))) => Ok(()),
        never = service.plane.keep_time() => never,
        () = service.locate(answers) => Ok(()),
        () = service.save_map() => Ok(()),
        result = control::serve(listener, |request| service.answer(request)) => result,
    }
}

impl Service {
    /// Hands the merged map to the data plane.
    fn publish(&self) {
        let hubs = self.hubs.borrow();
        let merged = peers::merge(&hubs, &self.map.borrow());
        self.plane.set_peers(peers::entries(&hubs, &merged));
        self.map.send_if_modified(|map| std::mem::replace(map, merged) != *map);
    }

    async fn save_map(&self) {
        let mut changes = self.map.subscribe();
        loop {
            let map = changes.borrow_and_update().clone();
            if let Err(problem) = host::blocking(move || peers::save(&map)).await {
                tracing::warn!("{}", problem.one_line());
            }
            // Changes come in bursts.
            sleep(Duration::from_millis(500)).await;
            let _ = changes.changed().await;
        }
    }

    async fn locate(&self, mut answers: mpsc::Receiver<(mesh::stun::Id, std::net::SocketAddr)>) {
        loop {
            let before = self.location.borrow().clone();
            let local = locator::local_endpoints(&self.enrolment.network, self.port);
            let server = self.hubs.borrow().iter().find_map(|hub| Some(hub.session.as_ref()?.udp));
            let early = |public| {
                self.move_to(
                    Location { local: local.clone(), public: Some(public), nat: before.nat },
                    false,
                )
            };
            let (public, nat) = match server {
                Some(server) => {
                    locator::ask(&self.plane, &mut answers, server, &local, early).await
                }
                None => (before.public, before.nat),
            };
            if local != before.local {
                self.publish();
            }
            self.move_to(Location { local, public, nat }, true);
            // Asking also keeps the NAT's mapping open.
            let pause = Duration::from_secs(if self.plane.is_active() { 5 } else { 20 });
            let _ = timeout(pause, self.relocate.notified()).await;
        }
    }

    fn move_to(&self, location: Location, finished: bool) {
        self.location.send_if_modified(|known| {
            if known.whereabouts() != location.whereabouts() {
                let hubs = self.hubs.borrow();
                let sessions = hubs.iter().filter_map(|hub| hub.session.as_ref());
                sessions.for_each(|session| {
                    session.outbox.send(Message::Endpoints(location.whereabouts()))
                });
            }
            *known = location;
            finished
        });
    }

    async fn stay_connected(&self, number: usize) {
        let (address, mut pause) = (&self.enrolment.hubs[number], Duration::ZERO);
        loop {
            let began = Instant::now();
            let failure = match link::connect(address, &self.enrolment.keys).await {
                Ok(link) => self.attend(number, link).await,
                Err(failure) => failure,
            };
            let hub = |hubs: &mut Vec<Hub>| {
                (hubs[number].session.take(), hubs[number].failure.replace(failure.clone()))
            };
            let (session, earlier) = hub(&mut self.hubs.borrow_mut());
            if earlier.is_none_or(|earlier| earlier.problem != failure.problem) {
                tracing::warn!("{}", failure.problem.one_line());
            }
            // A connection that had been working is made again at once: a NAT may have moved.
            let lasted = session.is_some() && began.elapsed() > ANSWER;
            pause = if lasted {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_millis(200), Duration::from_secs(8))
            };
            if session.is_some() {
                self.publish();
            }
            sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        }
    }

    /// Serves one connection until it fails.
    async fn attend(&self, number: usize, link: Link) -> Failure {
        let (address, Link { welcome, remote, stream, mut inbox }) =
            (&self.enrolment.hubs[number], link);
        if (&welcome.you, &welcome.network) != (&self.enrolment.member, &self.enrolment.network) {
            return Failure::rejected(
                address,
                "the hub's networks or this node's addresses have changed since it enrolled",
            );
        }
        let same_replica = |hub: &Hub| {
            hub.session
                .as_ref()
                .is_some_and(|session| session.map.contains_key(&welcome.hub.address))
        };
        if self.hubs.borrow().iter().any(same_replica) {
            let cause = "another of the configured addresses leads to the same hub";
            return Problem::new(format!("not using {address}"), cause, "List each hub once.")
                .into();
        }
        let (outbox, udp) = (Arc::new(Outbox::default()), (remote.ip(), welcome.udp_port).into());
        let whereabouts = Whereabouts { endpoints: vec![udp], nat: mesh::nat::Nat::None };
        let map = Map::from([(
            welcome.hub.address,
            Peer { member: welcome.hub, whereabouts, online: true },
        )]);
        let session = Some(Session { outbox: outbox.clone(), udp, map, synced: false });
        self.hubs.borrow_mut()[number] = Hub { address: address.clone(), session, failure: None };
        outbox.send(Message::Endpoints(self.location.borrow().whereabouts()));
        self.relocate.notify_one();
        tracing::info!("connected to the hub {address}");

        let (mut reader, writer) = tokio::io::split(stream);
        let listen = async {
            let (mut inbound, mut heard, mut pinged) = (Inbound::default(), Instant::now(), None);
            loop {
                let mut changed = false;
                while let Some(frame) = inbox.frame()? {
                    match frame {
                        Frame::Packet { peer, payload } => {
                            // The sender may be in the change just before.
                            if std::mem::take(&mut changed) {
                                self.publish();
                            }
                            inbound.relayed(&self.plane, peer, payload);
                        }
                        Frame::Message(message) => match *message {
                            Message::Refused { reason } => {
                                return Ok(Failure::rejected(address, reason));
                            }
                            message => changed |= self.take_in(number, message),
                        },
                        Frame::Ping => outbox.send(Frame::Pong),
                        Frame::Pong | Frame::Unknown => {}
                    }
                }
                inbound.flush(&self.plane);
                if changed {
                    self.publish();
                }
                match (timeout(QUIET[0], inbox.fill(&mut reader)).await, pinged) {
                    (Ok(read), _) => (heard, pinged) = read.map(|()| (Instant::now(), None))?,
                    (Err(_), Some(at)) if Instant::now() > at + ANSWER => {
                        return Err(std::io::ErrorKind::TimedOut.into());
                    }
                    (Err(_), None) if heard.elapsed() >= QUIET[1] || self.plane.is_active() => {
                        outbox.send(Frame::Ping);
                        pinged = Some(Instant::now());
                    }
                    (Err(_), _) => {}
                }
            }
        };
        let ended = tokio::select! {
            ended = listen => ended,
            ended = outbox.drain(writer) => ended.and(Err(std::io::ErrorKind::BrokenPipe.into())),
        };
        ended.unwrap_or_else(|error| Failure::broken(address, &error))
    }

    /// Says whether the map in force may have changed.
    fn take_in(&self, number: usize, message: Message) -> bool {
        let mut hubs = self.hubs.borrow_mut();
        let Some(session) = &mut hubs[number].session else { return false };
        match message {
            Message::Peer(peer) if peer.member == self.enrolment.member => return false,
            Message::Peer(peer) => drop(session.map.insert(peer.member.address, peer)),
            Message::Gone { address } => drop(session.map.remove(&address)),
            Message::Synced => session.synced = true,
            _ => return false,
        }
        session.synced
    }
}
