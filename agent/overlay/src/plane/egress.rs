//! Sends datagrams to one peer, over UDP, through a hub's relay, or both.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use mesh::path::{Time, Transport};

use super::io::{Datagrams, Udp};
use super::udp_relay::UdpRelay;
use crate::drops::{Drops, Reason};
use crate::outbox::Outbox;

/// A connection between a node and a hub, over which a peer can be reached.
#[derive(Clone)]
pub struct Relay {
    pub outbox: Arc<Outbox>,
    /// The address that goes in each frame.
    pub label: Ipv4Addr,
    /// The same hub's relay over UDP, if it has one.
    pub udp: Option<Arc<UdpRelay>>,
}

/// A socket that reaches one address, which the shared one does not.
#[derive(Clone)]
pub struct OwnSocket {
    pub to: SocketAddr,
    pub udp: Arc<dyn Udp>,
    pub since: Time,
}

/// What leads to a peer, apart from the shared socket.
#[derive(Clone, Default)]
pub struct Ways {
    pub relay: Option<Relay>,
    pub own_socket: Option<OwnSocket>,
}

pub struct Egress<'a> {
    pub udp: &'a dyn Udp,
    pub ways: &'a Ways,
    pub drops: &'a Drops,
    pub now: Time,
}

impl Egress<'_> {
    pub fn send(&self, transport: Transport, datagrams: Datagrams<'_>) {
        if let Transport::Direct(to) | Transport::Both(to) = transport {
            let own = self.ways.own_socket.as_ref().filter(|own| own.to == to);
            if !own.map_or(self.udp, |own| &*own.udp).send(to, datagrams) {
                self.drops.count(Reason::NoPath);
            }
        }
        match (transport, &self.ways.relay) {
            (Transport::Direct(_), _) | (Transport::Both(_), None) => {}
            (Transport::UdpRelay, Some(Relay { udp: Some(hub), label, .. })) => {
                if !hub.send(self.udp, self.now, *label, datagrams) {
                    self.drops.count(Reason::NoPath);
                }
            }
            (Transport::Relay, None) | (Transport::UdpRelay, _) => self.drops.count(Reason::NoPath),
            (Transport::Relay | Transport::Both(_), Some(relay)) => {
                for datagram in datagrams.each() {
                    if !relay.outbox.packet(relay.label, datagram) {
                        self.drops.count(Reason::QueueFull);
                    }
                }
            }
        }
    }
}

/// The handshakes, probes and answers that are made while a peer is locked, and sent afterwards.
#[derive(Default)]
pub struct Deferred {
    datagrams: Vec<(Transport, Vec<u8>)>,
    probes: Vec<(Transport, Vec<u8>)>,
    /// One of them is a call or answers one, so the pair has no direct path.
    pub has_call: bool,
}

impl Deferred {
    pub fn push(&mut self, transport: Transport, datagram: &[u8]) {
        self.datagrams.push((transport, datagram.to_vec()));
    }

    pub fn push_probe(&mut self, transport: Transport, probe: Vec<u8>) {
        self.probes.push((transport, probe));
    }

    pub fn is_empty(&self) -> bool {
        self.datagrams.is_empty() && self.probes.is_empty()
    }

    pub fn send(self, egress: &Egress<'_>) {
        for (transport, datagram) in self.datagrams {
            egress.send(transport, Datagrams::one(&datagram));
        }
        // A probe that cannot be sent is an answer in itself, and no loss to count.
        let uncounted = Egress { drops: &Drops::default(), ..*egress };
        for (transport, probe) in self.probes {
            uncounted.send(transport, Datagrams::one(&probe));
        }
    }
}
