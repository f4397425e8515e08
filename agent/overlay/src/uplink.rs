//! Keeps the service connected to one hub, and takes in what the hub sends.

use std::sync::Arc;
use std::time::Duration;

use mesh::frame::{Frame, Message};
use mesh::map::{Candidates, Peer, Role};
use model::Problem;
use tokio::time::{Instant, sleep, timeout};

use crate::link::{self, Failure, Link};
use crate::peers::{Hub, Map, Session};
use crate::plane::Inbound;
use crate::service::Service;
use crate::wire::Outbox;

/// The hub cuts off a node that sends nothing, however much that node hears.
const KEEPALIVE: Duration = Duration::from_secs(10);
/// While there is traffic, a hub that is quiet for this long is pinged.
const QUIET: Duration = Duration::from_secs(1);
/// How long it then has to answer.
const ANSWER: Duration = Duration::from_secs(5);

impl Service {
    pub async fn stay_connected(&self, number: usize) {
        let (address, mut pause) = (&self.enrolment.hubs[number], Duration::ZERO);
        loop {
            let began = Instant::now();
            let proxy = host::proxy::saved();
            let failure = match link::connect(address, &self.enrolment.keys, &proxy).await {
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
        if welcome.you != self.enrolment.member {
            return Failure::rejected(
                address,
                "this node's addresses have changed since it enrolled",
            );
        }
        let outdated = welcome.network != self.enrolment.network;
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
        let (outbox, udp) =
            (Arc::new(Outbox::default()), remote.map(|ip| (ip, welcome.udp_port).into()));
        let candidates = Candidates { endpoints: Vec::from_iter(udp), nat: mesh::nat::Nat::None };
        let map = Map::from([(
            welcome.hub.address,
            Peer { member: welcome.hub, candidates, online: true },
        )]);
        let session = Some(Session {
            outbox: outbox.clone(),
            udp,
            map,
            synced: false,
            doubted: false,
            outdated,
        });
        self.hubs.borrow_mut()[number] = Hub { address: address.clone(), session, failure: None };
        outbox.send(Message::Endpoints(self.location.borrow().candidates()));
        self.relocate.notify_one();
        tracing::info!("connected to the hub {address}");

        let (mut reader, writer) = tokio::io::split(stream);
        let listen = async {
            let (mut inbound, mut pinged, mut waiting) =
                (Inbound::default(), Instant::now(), false);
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
                            Message::Refused { reason, .. } => {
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
                let quiet = match timeout(QUIET, inbox.fill(&mut reader)).await {
                    Ok(read) => read.map(|()| false)?,
                    Err(_) => true,
                };
                waiting &= quiet;
                self.doubt(number, waiting);
                if waiting && pinged.elapsed() > ANSWER {
                    return Err(std::io::ErrorKind::TimedOut.into());
                }
                if !waiting && (pinged.elapsed() > KEEPALIVE || (quiet && self.plane.is_active())) {
                    outbox.send(Frame::Ping);
                    (pinged, waiting) = (Instant::now(), true);
                }
            }
        };
        let ended = tokio::select! {
            ended = listen => ended,
            ended = outbox.drain(writer) => ended.and(Err(std::io::ErrorKind::BrokenPipe.into())),
        };
        ended.unwrap_or_else(|error| Failure::broken(address, &error))
    }

    fn doubt(&self, number: usize, doubted: bool) {
        let mut hubs = self.hubs.borrow_mut();
        let before =
            hubs[number].session.as_mut().map(|one| std::mem::replace(&mut one.doubted, doubted));
        drop(hubs);
        if before == Some(!doubted) {
            self.publish();
        }
    }

    /// Says whether the map in force may have changed.
    fn take_in(&self, number: usize, message: Message) -> bool {
        let mut hubs = self.hubs.borrow_mut();
        let Some(session) = &mut hubs[number].session else { return false };
        match message {
            Message::Peer(peer) if peer.member == self.enrolment.member => return false,
            Message::Peer(peer) => drop(session.map.insert(peer.member.address, peer)),
            Message::Gone { address } => drop(session.map.remove(&address)),
            Message::Gateway { name } => {
                let mut known =
                    hubs.iter().flat_map(|hub| &hub.session).flat_map(|one| one.map.values());
                let holder =
                    known.find(|peer| peer.member.role == Role::Hub && peer.member.name == name);
                holder.inspect(|holder| self.plane.send_through(holder.member.address));
                self.gateway.replace(Some(name));
                return false;
            }
            Message::Synced => session.synced = true,
            _ => return false,
        }
        session.synced
    }
}
