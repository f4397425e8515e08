//! When the catalog is written to the disk, which may be an SD card.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use crate::catalog::Catalog;

/// Changes of endpoints wait this long, unless something else is saved.
const ENDPOINT_CHANGES: Duration = Duration::from_secs(6 * 3600);
/// A power cut often follows the line's, but the line may flap.
const BETWEEN_OUTAGES: Duration = Duration::from_secs(600);
/// About 22 MB a day.
const BYTES_PER_SECOND: f64 = 250.0;
const BURST_BYTES: f64 = 4e6;
/// What the file system writes besides the file.
const OVERHEAD_BYTES: f64 = 16e3;

/// Limits the writes of one file. Times are the distance from any fixed moment.
pub struct Budget {
    bytes: f64,
    as_of: Duration,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: BURST_BYTES, as_of: Duration::ZERO }
    }
}

impl Budget {
    fn left(&self, now: Duration) -> f64 {
        BURST_BYTES.min(self.bytes + (now - self.as_of).as_secs_f64() * BYTES_PER_SECOND)
    }

    pub fn allows_write(&self, now: Duration) -> bool {
        self.left(now) > 0.0
    }

    pub fn spend(&mut self, now: Duration, bytes: usize) {
        self.bytes = (self.left(now) - bytes as f64 - OVERHEAD_BYTES).max(-BURST_BYTES);
        self.as_of = now;
    }
}

/// Tells which parts of two catalogs differ.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    services: u64,
    slices: u64,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Fingerprint {
    pub fn of(catalog: &Catalog) -> Self {
        Self { services: hash(&catalog.services), slices: hash(&catalog.slices) }
    }
}

/// For the whole catalog. The site's part of it has a file and a budget of its own.
pub struct Schedule {
    saved: Fingerprint,
    budget: Budget,
    saved_for_outage_at: Option<Duration>,
}

impl Schedule {
    pub fn new(saved: Fingerprint) -> Self {
        Self { saved, budget: Budget::default(), saved_for_outage_at: None }
    }

    pub fn is_due(&self, now: Duration, current: Fingerprint, is_offline: bool) -> bool {
        let is_new_outage = is_offline
            && self.saved_for_outage_at.is_none_or(|earlier| now - earlier >= BETWEEN_OUTAGES);
        let has_waited = now - self.budget.as_of >= ENDPOINT_CHANGES;
        (current.services != self.saved.services && self.budget.allows_write(now))
            || (current != self.saved && (is_new_outage || has_waited))
    }

    pub fn record(&mut self, now: Duration, saved: Fingerprint, bytes: usize, is_offline: bool) {
        self.budget.spend(now, bytes);
        self.saved = saved;
        if is_offline {
            self.saved_for_outage_at = Some(now);
        }
    }
}
