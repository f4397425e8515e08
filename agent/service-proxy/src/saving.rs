//! When the catalog is written to the disk, which may be an SD card.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use ipnet::Ipv4Net;

use crate::catalog::Catalog;
use crate::reach::within;

/// Changes beyond the site wait this long, unless something else is saved.
const FAR_CHANGES: Duration = Duration::from_secs(6 * 3600);
/// A power cut often follows the line's, but the line may flap.
const BETWEEN_OUTAGES: Duration = Duration::from_secs(600);
/// About 43 MB a day.
const BYTES_PER_SECOND: f64 = 500.0;
const BURST_BYTES: f64 = 8e6;
/// What the file system writes besides the file.
const OVERHEAD_BYTES: f64 = 16e3;

/// Tells which parts of two catalogs differ.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// The site's endpoints and their Services, and whatever else the site needs at once.
    site: u64,
    services: u64,
    slices: u64,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Fingerprint {
    /// `site` are the addresses and pod CIDRs of the site's nodes.
    pub fn of(catalog: &Catalog, site: &[Ipv4Net], settings: impl Hash) -> Self {
        let mut near = BTreeSet::new();
        for slice in catalog.slices.values() {
            let service = catalog.services.get(&slice.service);
            let endpoints = slice.endpoints.iter().filter(|it| within(site, it.address));
            near.extend(endpoints.map(|it| hash((&slice.service, service, &slice.ports, it))));
        }
        Self {
            site: hash((near, settings)),
            services: hash(&catalog.services),
            slices: hash(&catalog.slices),
        }
    }
}

/// Times are the distance from any fixed moment.
pub struct Schedule {
    saved: Fingerprint,
    saved_at: Duration,
    /// As of `saved_at`.
    budget: f64,
    saved_for_outage_at: Option<Duration>,
}

impl Schedule {
    pub fn new(saved: Fingerprint) -> Self {
        Self { saved, saved_at: Duration::ZERO, budget: BURST_BYTES, saved_for_outage_at: None }
    }

    fn budget(&self, now: Duration) -> f64 {
        BURST_BYTES.min(self.budget + (now - self.saved_at).as_secs_f64() * BYTES_PER_SECOND)
    }

    /// Half of the budget is kept for the site's own changes.
    pub fn is_due(&self, now: Duration, current: Fingerprint, is_offline: bool) -> bool {
        let budget = self.budget(now);
        let is_new_outage = is_offline
            && self.saved_for_outage_at.is_none_or(|earlier| now - earlier >= BETWEEN_OUTAGES);
        (current.site != self.saved.site && budget > 0.0)
            || (current.services != self.saved.services && budget > BURST_BYTES / 2.0)
            || (current != self.saved && (is_new_outage || now - self.saved_at >= FAR_CHANGES))
    }

    pub fn record(&mut self, now: Duration, saved: Fingerprint, bytes: usize, is_offline: bool) {
        self.budget = (self.budget(now) - bytes as f64 - OVERHEAD_BYTES).max(-BURST_BYTES);
        self.saved = saved;
        self.saved_at = now;
        if is_offline {
            self.saved_for_outage_at = Some(now);
        }
    }
}
