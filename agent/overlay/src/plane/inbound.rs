//! From the network to the interface. Nothing here is trusted until it is authenticated. Packets
//! of one batch are merged again before the kernel sees them.

use std::net::{Ipv4Addr, SocketAddr};

use boringtun::noise::handshake::parse_handshake_anon;
use boringtun::noise::{Packet, TunnResult};
use mesh::features::Features;
use mesh::map::{Key, Role};
use mesh::packet::Ecn;
use mesh::path::{Time, Transport};
use mesh::probe::{self, key_prefix};
use mesh::relay::{Datagram, Kind};
use mesh::{packet, stun};

use super::context::{Context, Stun};
use super::forwarder::Forwarding;
use super::io::{Datagrams, Envelope, WorkerIo};
use super::merge::Merger;
use super::offload::has_wrong_checksum;
use super::peer::{Arrival, Locked, TunnelPeer};
use super::table::Table;
use super::wireguard::{Decrypted, MAX_DATAGRAM};
use crate::drops::Reason;

/// Takes in the datagrams of one turn.
pub struct Ingress<'a> {
    pub context: &'a Context,
    pub table: &'a Table,
    pub io: &'a WorkerIo,
    pub now: Time,
    pub merger: &'a mut Merger,
}

impl Ingress<'_> {
    /// Takes a datagram that a hub relayed from the peer with the address `source`.
    pub fn on_relayed(&mut self, by: Arrival<'_>, source: Ipv4Addr, ecn: Ecn, datagram: &[u8]) {
        let Some(peer) = self.table.by_address(source) else {
            return self.context.drops.count(Reason::Unauthenticated);
        };
        match probe::claimed_sender(datagram) {
            Some(sender) if sender == key_prefix(&peer.member.key) => {
                peer.on_probe(self.context, &*self.io.udp, self.now, by, datagram)
            }
            None if (1..=MAX_DATAGRAM).contains(&datagram.len()) => {
                self.on_wireguard(peer, None, ecn, datagram)
            }
            _ => self.context.drops.count(Reason::Malformed),
        }
    }

    pub fn on_udp(&mut self, forwarding: &mut Forwarding<'_>, envelope: Envelope, datagram: &[u8]) {
        let Self { context, table, io, now, .. } = *self;
        let Envelope { from, ecn } = envelope;
        if let Some(parsed) = Datagram::parse(datagram) {
            let handled = self.on_udp_relay(forwarding, envelope, &parsed, datagram);
            return handled.unwrap_or_else(|reason| context.drops.count(reason));
        }
        if datagram.len() > MAX_DATAGRAM {
            return context.drops.count(Reason::Malformed);
        }
        if let Some(sender) = probe::claimed_sender(datagram) {
            return match table.by_key(sender) {
                Some(peer) if table.network.allows_endpoint(from) => {
                    let by = Arrival::Direct(table.endpoint(from));
                    peer.on_probe(context, &*io.udp, now, by, datagram)
                }
                _ => context.drops.count(Reason::Unauthenticated),
            };
        }
        let mut cookie = [0; 64];
        let peer = match context.limiter.verify_packet(Some(from.ip()), datagram, &mut cookie) {
            Ok(Packet::PacketData(data)) => table.by_index(data.receiver_idx >> 8),
            Ok(Packet::HandshakeResponse(response)) => table.by_index(response.receiver_idx >> 8),
            Ok(Packet::PacketCookieReply(reply)) => table.by_index(reply.receiver_idx >> 8),
            Ok(Packet::HandshakeInit(initiation)) => {
                let own_key = context.own.key.0.into();
                let half = parse_handshake_anon(&context.secret, &own_key, &initiation).ok();
                half.and_then(|half| table.by_key(key_prefix(&Key(half.peer_static_public))))
            }
            Err(TunnResult::WriteToNetwork(cookie)) => {
                io.udp.send(from, Datagrams::one(cookie));
                return;
            }
            Err(_) if stun::is_stun(datagram) && self.on_stun(from, datagram) => return,
            Err(_) => return context.drops.count(Reason::Malformed),
        };
        match peer {
            Some(peer) => self.on_wireguard(peer, Some(from), ecn, datagram),
            None => context.drops.count(Reason::Unauthenticated),
        }
    }

    /// `datagram` is what `bytes` hold.
    fn on_udp_relay(
        &mut self,
        forwarding: &mut Forwarding<'_>,
        envelope: Envelope,
        datagram: &Datagram<'_>,
        bytes: &[u8],
    ) -> Result<(), Reason> {
        let Self { context, table, now, .. } = *self;
        let Envelope { from, ecn } = envelope;
        if !(1..=MAX_DATAGRAM).contains(&datagram.body.len()) {
            return Err(Reason::Malformed);
        }
        let hub = || context.udp_relays.at(from).ok_or(Reason::Unauthenticated);
        match datagram.kind {
            Kind::Request | Kind::Forward if table.network.allows_endpoint(from) => {
                context.forwarder.on_datagram(forwarding, now, envelope, datagram, bytes)
            }
            Kind::Challenge if hub()?.on_challenge(now, datagram, bytes) => Ok(()),
            Kind::Deliver => {
                self.on_relayed(Arrival::UdpRelay(&*hub()?), datagram.source, ecn, datagram.body);
                Ok(())
            }
            _ => Err(Reason::Unauthenticated),
        }
    }

    /// Says whether the message was of use.
    fn on_stun(&self, from: SocketAddr, datagram: &[u8]) -> bool {
        match &self.context.stun {
            Stun::Server => {
                let Some(answer) = stun::answer(datagram, from) else { return false };
                self.io.udp.send(from, Datagrams::one(&answer));
                true
            }
            Stun::Client(answers) => {
                stun::read_answer(datagram).is_some_and(|answer| answers.try_send(answer).is_ok())
            }
        }
    }

    /// `from` is `None` for a datagram that came by relay.
    fn on_wireguard(
        &mut self,
        peer: &TunnelPeer,
        from: Option<SocketAddr>,
        ecn: Ecn,
        datagram: &[u8],
    ) {
        let Self { context, table, io, now, .. } = *self;
        let source = from.map_or(peer.member.address.into(), |from| from.ip());
        let open = |locked: &mut Locked<'_>, out: &mut [u8]| {
            let decrypted = locked.wireguard.decrypt(source, datagram, out);
            if let Decrypted::Reply(length) = decrypted {
                let back = from.map_or(Transport::Relay, Transport::Direct);
                locked.deferred.push(back, &out[..length]);
            }
            let transport = locked.paths.transport(now);
            locked.wireguard.release_queued(|queued| locked.deferred.push(transport, queued));
            let inner = match decrypted {
                Decrypted::Packet(length) => &mut out[..length],
                Decrypted::Rejected => return Err(Reason::Unauthenticated),
                Decrypted::Reply(_) | Decrypted::Nothing => return Ok(None),
            };
            filter(context, table, peer, inner)?;
            if !locked.features.has(Features::CHECKSUMS) && has_wrong_checksum(inner) {
                return Err(Reason::Malformed);
            }
            locked.on_data();
            packet::clamp_mss(inner, locked.paths.mtu());
            // RFC 6040 drops a packet that cannot take the mark. We never invite a mark for one.
            if ecn == Ecn::Ce {
                packet::mark_congestion(inner);
            }
            if peer.member.role == Role::Hub {
                context.set_gateway(peer.member.address);
            }
            Ok(Some(inner.len()))
        };
        self.merger.push(&*io.tun, |out| {
            let opened = peer.with_connection(context, &*io.udp, now, |locked| open(locked, out));
            opened.inspect_err(|&reason| context.drops.count(reason)).ok().flatten()
        });
    }
}

/// A peer may send only from its own addresses, and only to ours.
fn filter(
    context: &Context,
    table: &Table,
    peer: &TunnelPeer,
    packet: &[u8],
) -> Result<(), Reason> {
    let (source, destination) = packet::addresses(packet).ok_or(Reason::Malformed)?;
    if !table.network.belongs_to(&peer.member, source) {
        return Err(Reason::ForeignSource);
    }
    if !table.network.belongs_to(&context.own, destination) || table.is_closed(destination) {
        return Err(Reason::ForeignDestination);
    }
    Ok(())
}
