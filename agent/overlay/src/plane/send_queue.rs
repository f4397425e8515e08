//! What waits to be encrypted for one peer. Here flows can be told apart, and a drop costs nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mesh::flow_queue::{Dequeued, FlowQueue};
use mesh::path::Time;

/// For one peer. Once all the queues together hold [`MAX_TOTAL_BYTES`], each may have only the least.
const MAX_BYTES: usize = 4 << 20;
const MIN_BYTES: usize = 128 << 10;
const MAX_TOTAL_BYTES: usize = 16 << 20;
/// A packet that has waited this long has been sent again or given up.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// About what the allocator and the queue take for each entry.
const ENTRY_BYTES: usize = 96;

/// The bytes in all of a machine's queues.
pub type Total = Arc<AtomicUsize>;

/// One read of the interface.
pub struct Read {
    /// It may go on beyond the read.
    pub buffer: Vec<u8>,
    pub length: usize,
}

impl Read {
    fn cost(&self) -> usize {
        self.length + ENTRY_BYTES
    }
}

pub struct SendQueue {
    flows: FlowQueue<Read>,
    total: Total,
    /// A thread has taken on sending from it.
    is_claimed: bool,
}

impl SendQueue {
    pub fn new(total: Total) -> Self {
        Self { flows: FlowQueue::default(), total, is_claimed: false }
    }

    /// Says how many reads were dropped to make room.
    pub fn push(&mut self, now: Time, flow: u32, read: Read) -> usize {
        let cost = read.cost();
        self.flows.push(now, flow, read, cost);
        let is_tight = self.total.fetch_add(cost, Relaxed) > MAX_TOTAL_BYTES;
        let mut dropped = 0;
        while self.flows.bytes() > if is_tight { MIN_BYTES } else { MAX_BYTES }
            && let Some(read) = self.flows.shed()
        {
            self.total.fetch_sub(read.cost(), Relaxed);
            dropped += 1;
        }
        dropped
    }

    pub fn pop(&mut self, now: Time) -> Option<Dequeued<Read>> {
        self.flows.pop(now).inspect(|next| _ = self.total.fetch_sub(next.item.cost(), Relaxed))
    }

    /// Keeps a peer that takes nothing from using up the others' room. Says how many reads it drops.
    pub fn expire(&mut self, now: Time) -> usize {
        let before = self.flows.bytes();
        let expired = self.flows.expire(now.saturating_sub(MAX_WAIT));
        self.total.fetch_sub(before - self.flows.bytes(), Relaxed);
        expired
    }

    /// Says whether the caller is now the one that sends.
    pub fn claim(&mut self) -> bool {
        !self.flows.is_empty() && !std::mem::replace(&mut self.is_claimed, true)
    }

    pub fn release(&mut self) {
        self.is_claimed = false;
    }

    /// Says whether it was.
    pub fn release_if_empty(&mut self) -> bool {
        self.is_claimed = !self.flows.is_empty();
        !self.is_claimed
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        self.total.fetch_sub(self.flows.bytes(), Relaxed);
    }
}
