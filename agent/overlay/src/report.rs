//! The service's answers to `overlay status`, `ping` and `netcheck`.

use std::time::Duration;

use mesh::map::Peer;
use mesh::nat::Nat;
use mesh::path::Time;
use model::{Problem, Result};
use serde_json::{Value, json};

use crate::control::{HubStatus, Netcheck, PeerStatus, Request, Status};
use crate::service::Service;

/// How long `ping` waits for a direct path once the relay has answered, and for any answer at all.
const FOR_DIRECT: Duration = Duration::from_secs(2);
const FOR_ANY: Duration = Duration::from_secs(6);

impl Service {
    pub async fn answer(&self, request: Request) -> Result<Value> {
        Ok(match request {
            Request::Status => json!(Status {
                address: self.enrolment.member.address,
                mtu: mesh::MTU,
                gateway: self.gateway.borrow().clone(),
                hubs: self.hub_statuses(),
                peers: self
                    .map
                    .borrow()
                    .values()
                    .map(|peer| self.peer_status(peer, Time::ZERO))
                    .collect(),
                dropped: self.plane.drops.by_name(),
            }),
            Request::Ping { peer } => json!(self.ping(&peer).await?),
            Request::Netcheck => json!(self.netcheck().await),
        })
    }

    fn hub_statuses(&self) -> Vec<HubStatus> {
        let hubs = self.hubs.borrow();
        hubs.iter()
            .map(|hub| HubStatus {
                address: hub.address.clone(),
                connected: hub.session.as_ref().is_some_and(|session| session.synced),
                error: hub
                    .failure
                    .as_ref()
                    .map(|failure| format!("{}: {}", failure.problem.what, failure.problem.cause)),
                outdated: hub.session.as_ref().is_some_and(|session| session.outdated),
                rejected: hub.failure.as_ref().is_some_and(|failure| failure.rejected),
            })
            .collect()
    }

    fn peer_status(&self, peer: &Peer, since: Time) -> PeerStatus {
        let standing =
            self.plane.standing(peer.member.address, since).filter(|standing| standing.active);
        let path = standing.as_ref().and_then(|standing| standing.path);
        let obstacle = self.location.borrow().nat.obstacle(peer.candidates.nat);
        let (kind, reason) = match (&standing, path) {
            (_, Some(path)) if path.endpoint.lan => {
                ("lan", "both machines are on one network".into())
            }
            (_, Some(_)) => ("direct", "UDP gets through, and the two share no LAN".into()),
            (Some(_), None) if peer.online => {
                ("relay", format!("there is no direct path: {obstacle}"))
            }
            (Some(_), None) => {
                ("relay", "no probe is answered, and no hub has both machines connected".into())
            }
            (None, None) if peer.online => ("idle", "there has been no traffic lately".into()),
            (None, None) => (
                "idle",
                "there has been no traffic lately, and no hub has both machines connected".into(),
            ),
        };
        let latency =
            path.map(|path| path.latency).or(standing.and_then(|standing| standing.relay_latency));
        PeerStatus {
            name: peer.member.name.clone(),
            address: peer.member.address,
            path: kind.into(),
            endpoint: path.map(|path| path.endpoint.address),
            mtu: path.map_or(mesh::MTU, |path| path.mtu),
            latency_ms: latency.map(|latency| latency.as_micros() as f64 / 1000.0),
            reason,
        }
    }

    async fn ping(&self, name: &str) -> Result<PeerStatus> {
        let named =
            |peer: &&Peer| peer.member.name == name || peer.member.address.to_string() == name;
        let peer = self.map.borrow().values().find(named).cloned().ok_or_else(|| {
            Problem::new(
                format!("cannot ping {name:?}"),
                "no peer has that name or address",
                "`nodegraft overlay status` lists them.",
            )
        })?;
        let began = self.plane.now();
        self.plane.wake(peer.member.address);
        // Answers arrive on the data plane's threads, which signal nothing so as to stay fast.
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let (status, waited) = (self.peer_status(&peer, began), self.plane.now() - began);
            match status.latency_ms {
                Some(_) if status.endpoint.is_some() || waited > FOR_DIRECT => return Ok(status),
                None if waited > FOR_ANY => {
                    let fix = "Check `nodegraft overlay status` on both machines.";
                    return Err(Problem::new(
                        format!("{name} does not answer"),
                        status.reason,
                        fix,
                    ));
                }
                _ => {}
            }
        }
    }

    async fn netcheck(&self) -> Netcheck {
        let mut looks = self.location.subscribe();
        self.relocate.notify_one();
        let _ = looks.changed().await;
        let (location, hubs) = (looks.borrow().clone(), self.hub_statuses());
        let connected = hubs.iter().any(|hub| hub.connected);
        Netcheck {
            udp: location.public.is_some(),
            nat: if location.nat == Nat::Blocked { Nat::Unknown } else { location.nat },
            public_address: location.public,
            ipv6: location.local.iter().any(|endpoint| endpoint.is_ipv6()),
            advice: match connected {
                true => location.nat.advice().into(),
                false => "No hub is connected, so this is the last that was known. Allow outbound TCP to the hub.".into(),
            },
            hubs,
        }
    }
}
