//! From a peer's queue to the network. The packets of one turn take one path. They are encrypted
//! side by side in one buffer, and leave in few calls.

use mesh::features::Features;
use mesh::flow_queue::Dequeued;
use mesh::packet::{self, Ecn};
use mesh::path::{Route, Transport};

use super::context::Context;
use super::egress::{Egress, Ways};
use super::gso::{GsoQueue, MAX_RELAYED_SEGMENTS};
use super::io::{Datagrams, HEADROOM, MAX_PACKET, WorkerIo};
use super::peer::{Locked, TunnelPeer};
use super::send_queue::Read;
use super::split::split;
use super::wireguard::Encrypted;
use crate::drops::Reason;
use crate::lock;

const MAX_SPARE_READS: usize = 4;

/// One thread's.
#[derive(Default)]
pub struct Buffers {
    /// Each has room for the largest read of the interface.
    pub spare_reads: Vec<Vec<u8>>,
    datagrams: GsoQueue,
}

/// The caller has claimed the peer's queue. Says how many packets have left that, which is about
/// `budget` at most, or `None` if they have to wait.
pub fn send(
    context: &Context,
    io: &WorkerIo,
    peer: &TunnelPeer,
    buffers: &mut Buffers,
    budget: usize,
) -> Option<usize> {
    let now = context.now();
    let udp = &*io.udp;
    let (allowance, burst) = peer.with_connection(context, udp, now, |locked| {
        locked.on_data();
        (locked.allowance(), Burst::begin(locked, udp.max_segments()))
    });
    if allowance == 0 {
        return None;
    }
    let egress = Egress { udp, ways: &burst.ways, drops: &context.drops, now };
    let sender = |ecn| {
        let egress = &egress;
        move |contents: &[u8], segment_size| {
            egress.send(burst.transport, Datagrams { contents, segment_size, ecn });
        }
    };
    let mut ecn = Ecn::NotEct;
    let mut sent = 0;
    while sent < budget.min(allowance) {
        let Some(mut next) = lock(&peer.queue).pop(now) else { break };
        let inner = Ecn::of(&next.item.buffer[HEADROOM..]);
        if burst.carries_ecn && inner != ecn {
            buffers.datagrams.send_all(sender(ecn));
            ecn = inner;
        }
        let (packets, icmp_error) = peer.with_connection(context, udp, now, |locked| {
            burst.encrypt(context, locked, &mut next, &mut buffers.datagrams)
        });
        sent += packets.max(1);
        buffers.datagrams.send_full(burst.max_segments, sender(ecn));
        if let Some(icmp_error) = icmp_error {
            io.tun.send(&[&[0; HEADROOM], &icmp_error[..]].concat());
        }
        let Read { buffer, .. } = next.item;
        if buffer.len() == HEADROOM + MAX_PACKET && buffers.spare_reads.len() < MAX_SPARE_READS {
            buffers.spare_reads.push(buffer);
        }
    }
    buffers.datagrams.send_all(sender(ecn));
    Some(sent)
}

struct Burst {
    transport: Transport,
    route: Route,
    ways: Ways,
    mtu: u16,
    max_segments: usize,
    carries_ecn: bool,
}

impl Burst {
    fn begin(locked: &Locked<'_>, max_segments: usize) -> Self {
        let transport = locked.paths.transport(locked.now);
        Self {
            transport,
            route: locked.paths.route(locked.now),
            ways: locked.ways.clone(),
            mtu: locked.paths.mtu(),
            max_segments: match transport {
                Transport::UdpRelay => max_segments.min(MAX_RELAYED_SEGMENTS),
                _ => max_segments,
            },
            // A peer that ignores a router's mark would hide the congestion from the sender.
            carries_ecn: locked.features.has(Features::ECN),
        }
    }

    /// Gives the number of packets, and the ICMP error for one that is too big for the path.
    fn encrypt(
        &self,
        context: &Context,
        locked: &mut Locked<'_>,
        next: &mut Dequeued<Read>,
        datagrams: &mut GsoQueue,
    ) -> (usize, Option<Vec<u8>>) {
        let mut packets = 0;
        let mut enqueue = |packet: &[u8]| {
            let out = datagrams.spare();
            packets += 1;
            match locked.wireguard.encrypt(locked.now, packet, out) {
                Encrypted::Data(length) => datagrams.commit(length, self.max_segments),
                Encrypted::Handshake(length) => {
                    locked.deferred.push(self.transport, &out[..length])
                }
                Encrypted::Queued => {}
            }
        };
        let mut icmp_error = None;
        let Dequeued { item: Read { buffer, length }, is_congested, .. } = next;
        let whole = split(&mut buffer[..*length], |segment| {
            if std::mem::take(is_congested) && !packet::mark_congestion(segment) {
                context.drops.count(Reason::QueueFull);
            } else if segment.len() <= self.mtu.into() {
                packet::clamp_mss(segment, self.mtu);
                enqueue(segment);
            } else {
                if icmp_error.is_none() {
                    icmp_error = packet::fragmentation_needed(segment, self.mtu);
                }
                for fragment in packet::fragments(segment, self.mtu, fastrand::u16(..)) {
                    enqueue(&fragment);
                }
            }
        });
        if whole.is_none() {
            context.drops.count(Reason::Malformed);
        }
        // With no hub, nothing is on its way there.
        if self.route != Route::Relay || self.ways.relay.is_some() {
            locked.paths.on_sent(locked.now, self.route, packets);
        }
        (packets, icmp_error)
    }
}
