//! From the interface to a peer. One read may hold 64 KiB of a TCP stream. It is split, encrypted
//! side by side in one buffer, and sent in few calls, which reads for one address share.

use std::io::ErrorKind;
use std::net::Ipv4Addr;

use mesh::packet;
use mesh::path::{Time, Transport};

use super::context::Context;
use super::egress::{Egress, Relay};
use super::gso::{GsoQueue, MAX_RELAYED_SEGMENTS};
use super::io::{Segments, TURN, WorkerIo};
use super::peer::{Locked, TunnelPeer};
use super::send_window::Reservation;
use super::table::Table;
use super::wireguard::Encrypted;
use crate::drops::Reason;

#[derive(Default)]
pub struct Outbound {
    segments: Segments,
    /// How many of them the last read has filled.
    count: usize,
    /// How many more packets may be read in this turn.
    budget: usize,
    queue: GsoQueue,
}

/// Consecutive reads for one address. They all take the path that was chosen for the first.
struct Burst {
    transport: Transport,
    relay: Option<Relay>,
    max_segments: usize,
    began: Time,
    reservation: Reservation,
}

impl Burst {
    fn begin(locked: &mut Locked<'_>, max_segments: usize) -> Self {
        locked.on_traffic();
        let transport = locked.paths.transport(locked.now);
        let relay = match transport {
            Transport::Direct(_) => None,
            Transport::Relay | Transport::UdpRelay | Transport::Both(_) => locked.relay.cloned(),
        };
        let max_segments = match transport {
            Transport::UdpRelay => max_segments.min(MAX_RELAYED_SEGMENTS),
            _ => max_segments,
        };
        Self {
            transport,
            relay,
            max_segments,
            began: locked.now,
            reservation: locked.window.reserve(),
        }
    }

    fn sender<'a>(&'a self, context: &'a Context, io: &'a WorkerIo) -> impl FnMut(&[u8], usize) {
        let egress = Egress {
            udp: &*io.udp,
            relay: self.relay.as_ref(),
            drops: &context.drops,
            now: self.began,
        };
        move |batch, segment_size| egress.send(self.transport, batch, Some(segment_size))
    }
}

impl Outbound {
    /// Takes one turn.
    pub fn forward(&mut self, context: &Context, table: &Table, io: &WorkerIo) {
        self.budget = TURN;
        let mut next = self.read(context, table, io);
        while let Some(destination) = next {
            next = match table.route(context, destination) {
                Some(peer) => self.send_burst(context, table, io, peer, destination),
                None => {
                    context.drops.count(Reason::NoPeer);
                    self.read(context, table, io)
                }
            };
        }
    }

    /// Sends the read in hand, and those after it for the same address. It gives the destination
    /// of the read that it has left in hand.
    fn send_burst(
        &mut self,
        context: &Context,
        table: &Table,
        io: &WorkerIo,
        peer: &TunnelPeer,
        destination: Ipv4Addr,
    ) -> Option<Ipv4Addr> {
        let now = context.now();
        let max_segments = io.udp.max_segments();
        let mut burst = None;
        let mut next = Some(destination);
        let mut window_is_full = false;
        while next == Some(destination) {
            let icmp_error = peer.with_connection(context, &*io.udp, now, |locked| {
                window_is_full = locked.window.is_full();
                if window_is_full {
                    return None;
                }
                let burst = burst.get_or_insert_with(|| Burst::begin(locked, max_segments));
                self.encrypt(locked, burst.transport, burst.max_segments)
            });
            if window_is_full {
                break;
            }
            if let Some(burst) = &burst {
                self.queue.send_full(burst.max_segments, burst.sender(context, io));
            }
            if let Some(icmp_error) = icmp_error {
                io.tun.send(&icmp_error);
            }
            next = self.read(context, table, io);
        }
        if let Some(burst) = burst {
            self.queue.send_all(burst.sender(context, io));
            peer.release(burst.reservation);
        }
        if window_is_full {
            peer.wait_for_window();
        }
        next
    }

    /// Fills `segments`, and gives their destination. `None` ends the turn.
    fn read(&mut self, context: &Context, table: &Table, io: &WorkerIo) -> Option<Ipv4Addr> {
        while self.budget > 0 {
            self.count = match io.tun.receive(&mut self.segments) {
                Ok(0) => return None,
                Ok(count) => count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(_) => {
                    context.drops.count(Reason::Malformed);
                    return None;
                }
            };
            self.budget = self.budget.saturating_sub(self.count);
            match packet::addresses(&self.segments.packets[0][..self.segments.sizes[0]]) {
                Some((source, destination)) if table.network.belongs_to(&context.own, source) => {
                    return Some(destination);
                }
                Some(_) => context.drops.count(Reason::ForeignSource),
                // The kernel's IPv6 chatter ends here.
                None => {}
            }
        }
        None
    }

    /// Queues the read in hand. It gives the ICMP error for a packet that is too big for the path.
    fn encrypt(
        &mut self,
        locked: &mut Locked<'_>,
        transport: Transport,
        max_segments: usize,
    ) -> Option<Vec<u8>> {
        let mtu = locked.paths.mtu();
        let mut enqueue = |packet: &[u8]| {
            let out = self.queue.spare();
            match locked.wireguard.encrypt(locked.now, packet, out) {
                Encrypted::Data(length) => {
                    self.queue.commit(length, max_segments);
                    locked.window.advance(1);
                }
                Encrypted::Handshake(length) => locked.deferred.push(transport, &out[..length]),
                Encrypted::Queued => {}
            }
        };
        let mut icmp_error = None;
        let Segments { packets, sizes, .. } = &mut self.segments;
        for (segment, &size) in packets.iter_mut().zip(&sizes[..self.count]) {
            let segment = &mut segment[..size];
            if size <= mtu.into() {
                packet::clamp_mss(segment, mtu);
                enqueue(segment);
            } else {
                icmp_error = icmp_error.or_else(|| packet::fragmentation_needed(segment, mtu));
                for fragment in packet::fragments(segment, mtu, fastrand::u16(..)) {
                    enqueue(&fragment);
                }
            }
        }
        icmp_error
    }
}
