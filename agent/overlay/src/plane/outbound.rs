//! From the interface to the peers' queues, and whose turn it is to be sent to.
//!
//! The interface is read ahead of the sending, since its own queue knows no flows.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::sync::{Arc, LazyLock};

use mesh::packet;

use super::burst::{self, Buffers};
use super::context::Context;
use super::io::{HEADROOM, MAX_PACKET, TURN, WorkerIo};
use super::peer::TunnelPeer;
use super::send_queue::Read;
use super::table::Table;
use crate::drops::Reason;
use crate::lock;

/// Flows are hashed into so many queues.
const FLOWS: u64 = 1024;
const READ_BUFFER: usize = HEADROOM + MAX_PACKET;
/// Several times what a turn of sending takes, and too little to keep the socket waiting.
const READ_TURN_BYTES: usize = 1 << 20;

fn flow_of(packet: &[u8]) -> u32 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    (HASHER.hash_one(packet::flow(packet)) % FLOWS) as u32
}

#[derive(Default)]
pub struct Outbound {
    /// The peers whose queues this thread has claimed.
    claimed: VecDeque<Arc<TunnelPeer>>,
    buffers: Buffers,
}

impl Outbound {
    /// Takes one turn of reading.
    pub fn read(&mut self, context: &Context, table: &Table, io: &WorkerIo) {
        let now = context.now();
        let mut buffer = self.spare_buffer();
        let mut bytes = 0;
        for _ in 0..TURN {
            if bytes >= READ_TURN_BYTES {
                break;
            }
            let length = match io.tun.receive(&mut buffer) {
                Ok(length @ HEADROOM..) => length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                _ => {
                    context.drops.count(Reason::Malformed);
                    break;
                }
            };
            bytes += length;
            let packet = &buffer[HEADROOM..length];
            // The kernel's IPv6 chatter ends here.
            let Some((source, destination)) = packet::addresses(packet) else { continue };
            if !table.network.belongs_to(&context.own, source) {
                context.drops.count(Reason::ForeignSource);
                continue;
            }
            let Some(peer) = table.route(context, destination) else {
                context.drops.count(Reason::NoPeer);
                continue;
            };
            let flow = flow_of(packet);
            let owned = if length > READ_BUFFER / 2 {
                std::mem::replace(&mut buffer, self.spare_buffer())
            } else {
                buffer[..length].to_vec()
            };
            let mut queue = lock(&peer.queue);
            for _ in 0..queue.push(now, flow, Read { buffer: owned, length }) {
                context.drops.count(Reason::QueueFull);
            }
            if queue.claim() {
                self.claimed.push_back(peer.clone());
            }
        }
        self.buffers.spare_reads.push(buffer);
    }

    fn spare_buffer(&mut self) -> Vec<u8> {
        self.buffers.spare_reads.pop().unwrap_or_else(|| vec![0; READ_BUFFER])
    }

    pub fn has_backlog(&self) -> bool {
        !self.claimed.is_empty()
    }

    /// Takes one turn of sending.
    pub fn send(&mut self, context: &Context, io: &WorkerIo) {
        let mut budget = TURN;
        while budget > 0
            && let Some(peer) = self.claimed.pop_front()
        {
            let Some(sent) = burst::send(context, io, &peer, &mut self.buffers, budget) else {
                hold(context, io, &peer);
                continue;
            };
            budget = budget.saturating_sub(sent.max(1));
            if !lock(&peer.queue).release_if_empty() {
                self.claimed.push_back(peer);
            }
        }
    }

    /// Gives one turn to each peer that was held. It keeps no claim, so a worker can take over.
    pub fn send_held(&mut self, context: &Context, table: &Table, io: &WorkerIo) {
        let held = std::mem::take(&mut *lock(&context.held));
        for peer in held.into_iter().filter_map(|index| table.by_index(index)) {
            if lock(&peer.queue).claim() {
                burst::send(context, io, peer, &mut self.buffers, TURN);
                if !lock(&peer.queue).release_if_empty() {
                    hold(context, io, peer);
                }
            }
        }
    }
}

/// Leaves a claimed queue to [`Outbound::send_held`].
fn hold(context: &Context, io: &WorkerIo, peer: &TunnelPeer) {
    for _ in 0..lock(&peer.queue).expire(context.now()) {
        context.drops.count(Reason::QueueFull);
    }
    lock(&peer.queue).release();
    lock(&context.held).insert(peer.index);
    // The signal to go on may have come before the line above.
    if peer.with_connection(context, &*io.udp, context.now(), |locked| locked.allowance() > 0) {
        context.wake_held.notify_one();
    }
}
