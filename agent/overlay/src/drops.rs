//! Counts what is dropped, by reason. Nothing that an unauthenticated client can send is logged.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub enum Reason {
    Malformed,
    Unauthenticated,
    /// From an address that is not the sender's.
    ForeignSource,
    /// For an address that is not ours.
    ForeignDestination,
    NoPeer,
    NoPath,
    QueueFull,
}

const NAMES: [&str; 7] = [
    "malformed",
    "unauthenticated",
    "foreign_source",
    "foreign_destination",
    "no_peer",
    "no_path",
    "queue_full",
];

#[derive(Default)]
pub struct Drops([AtomicU64; NAMES.len()]);

impl Drops {
    pub fn count(&self, reason: Reason) {
        self.0[reason as usize].fetch_add(1, Relaxed);
    }

    pub fn by_name(&self) -> BTreeMap<String, u64> {
        NAMES
            .iter()
            .zip(&self.0)
            .map(|(name, count)| ((*name).to_owned(), count.load(Relaxed)))
            .collect()
    }
}
