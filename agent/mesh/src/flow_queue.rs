//! A queue in which a quiet flow does not wait for a busy one, and a busy one is told to slow down.
//!
//! It does the job of FQ-CoDel (RFC 8290). Flows take turns by start-time fair queueing in place of
//! round robin with a quantum, since one entry may be anything from 40 bytes to 64 KiB.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::path::Time;

/// CoDel's two constants (RFC 8289): a delay above the target that lasts an interval is congestion.
const TARGET: Duration = Duration::from_millis(5);
const INTERVAL: Duration = Duration::from_millis(100);

pub struct FlowQueue<T> {
    flows: BTreeMap<u32, Flow<T>>,
    /// Every flow, by the number of bytes on the clock at which its turn comes. One that has run
    /// empty stays until then, so that it cannot come back as new and jump the queue.
    turns: BTreeSet<(u64, u32)>,
    clock: u64,
    bytes: usize,
}

pub struct Dequeued<T> {
    pub flow: u32,
    pub item: T,
    /// The caller should mark or drop one packet of the flow.
    pub is_congested: bool,
}

struct Entry<T> {
    item: T,
    bytes: usize,
    queued: Time,
}

struct Flow<T> {
    entries: VecDeque<Entry<T>>,
    bytes: usize,
    codel: Codel,
}

impl<T> Flow<T> {
    fn pop(&mut self) -> Option<Entry<T>> {
        self.entries.pop_front().inspect(|entry| self.bytes -= entry.bytes)
    }
}

#[derive(Default)]
struct Codel {
    /// `None` while the delay is below the target.
    next_signal: Option<Time>,
    signals: u32,
}

impl Codel {
    fn is_congested(&mut self, now: Time, is_late: bool) -> bool {
        if !is_late {
            // A delay that soon returns needs about the rate of signals that has just cured it.
            if self.next_signal.take().is_some() {
                self.signals /= 2;
            }
            return false;
        }
        let due = *self.next_signal.get_or_insert(now + INTERVAL);
        if now < due {
            return false;
        }
        self.signals = self.signals.saturating_add(1);
        self.next_signal = Some(due + INTERVAL.div_f64(f64::from(self.signals).sqrt()));
        true
    }
}

impl<T> Default for FlowQueue<T> {
    fn default() -> Self {
        Self { flows: BTreeMap::new(), turns: BTreeSet::new(), clock: 0, bytes: 0 }
    }
}

impl<T> FlowQueue<T> {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn bytes_of(&self, flow: u32) -> usize {
        self.flows.get(&flow).map_or(0, |flow| flow.bytes)
    }

    /// `bytes` must be above zero.
    pub fn push(&mut self, now: Time, flow: u32, item: T, bytes: usize) {
        let flow = self.flows.entry(flow).or_insert_with(|| {
            self.turns.insert((self.clock, flow));
            Flow { entries: VecDeque::new(), bytes: 0, codel: Codel::default() }
        });
        flow.entries.push_back(Entry { item, bytes, queued: now });
        flow.bytes += bytes;
        self.bytes += bytes;
    }

    pub fn pop(&mut self, now: Time) -> Option<Dequeued<T>> {
        loop {
            let (start, id) = self.turns.pop_first()?;
            self.clock = start;
            let flow = self.flows.get_mut(&id)?;
            let Some(Entry { item, bytes, queued }) = flow.pop() else {
                self.flows.remove(&id);
                continue;
            };
            self.bytes -= bytes;
            self.turns.insert((start + bytes as u64, id));
            // One packet that waits alone is no queue, however slow the link is.
            let is_late = now.saturating_sub(queued) > TARGET && flow.bytes > 0;
            let is_congested = flow.codel.is_congested(now, is_late);
            return Some(Dequeued { flow: id, item, is_congested });
        }
    }

    /// Drops the entries that were queued before `deadline`, and says how many.
    pub fn expire(&mut self, deadline: Time) -> usize {
        let mut expired = 0;
        for flow in self.flows.values_mut() {
            while flow.entries.front().is_some_and(|entry| entry.queued < deadline)
                && let Some(entry) = flow.pop()
            {
                self.bytes -= entry.bytes;
                expired += 1;
            }
        }
        expired
    }

    /// Makes room, at the cost of the flow that has the most.
    pub fn shed(&mut self) -> Option<T> {
        let entry = self.flows.values_mut().max_by_key(|flow| flow.bytes)?.pop()?;
        self.bytes -= entry.bytes;
        Some(entry.item)
    }
}
