//! Sends datagrams to one peer, over UDP, through a hub's relay, or both.

use std::net::Ipv4Addr;
use std::sync::Arc;

use mesh::path::{Time, Transport};

use super::io::Udp;
use super::udp_relay::UdpRelay;
use crate::drops::{Drops, Reason};
use crate::wire::Outbox;

/// A connection between a node and a hub, over which a peer can be reached.
#[derive(Clone)]
pub struct Relay {
    pub outbox: Arc<Outbox>,
    /// The address that goes in each frame.
    pub label: Ipv4Addr,
    /// The same hub's relay over UDP, if it has one.
    pub udp: Option<Arc<UdpRelay>>,
}

pub struct Egress<'a> {
    pub udp: &'a dyn Udp,
    pub relay: Option<&'a Relay>,
    pub drops: &'a Drops,
    pub now: Time,
}

impl Egress<'_> {
    /// With `segment_size`, `contents` is a batch of datagrams of that size.
    pub fn send(&self, transport: Transport, contents: &[u8], segment_size: Option<usize>) {
        if let Transport::Direct(to) | Transport::Both(to) = transport
            && !self.udp.send(to, contents, segment_size)
        {
            self.drops.count(Reason::NoPath);
        }
        match (transport, self.relay) {
            (Transport::Direct(_), _) | (Transport::Both(_), None) => {}
            (Transport::UdpRelay, Some(Relay { udp: Some(hub), label, .. })) => {
                if !hub.send(self.udp, self.now, *label, contents, segment_size) {
                    self.drops.count(Reason::NoPath);
                }
            }
            (Transport::Relay, None) | (Transport::UdpRelay, _) => self.drops.count(Reason::NoPath),
            (Transport::Relay | Transport::Both(_), Some(relay)) => {
                for datagram in contents.chunks(segment_size.unwrap_or(usize::MAX)) {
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
            egress.send(transport, &datagram, None);
        }
        // A probe that cannot be sent is an answer in itself, and no loss to count.
        let uncounted = Egress { drops: &Drops::default(), ..*egress };
        for (transport, probe) in self.probes {
            uncounted.send(transport, &probe, None);
        }
    }
}
