//! How often the report may be written.

use std::time::Duration;

use cluster::node_report::NodeReport;
use tokio::time::Instant;

/// The average time between writes of a report that keeps changing.
const INTERVAL: Duration = Duration::from_secs(2 * 60);
/// For paths it grows with the fleet, so that all nodes together write at most once in this time.
const INTERVAL_PER_PEER: Duration = Duration::from_secs(2);
/// A node that has been quiet may use the writes of this much time at once.
const BURST: Duration = Duration::from_secs(10 * 60);

/// Two token buckets, so that restless paths do not hold back a finding. Each is the time at which it is
/// full again.
pub struct RateLimit {
    findings: Instant,
    paths: Instant,
}

impl RateLimit {
    pub fn new() -> Self {
        Self { findings: Instant::now(), paths: Instant::now() }
    }

    /// Whether to write `report` over `published` now. If so, the write is counted.
    pub fn admits(
        &mut self,
        published: Option<&NodeReport>,
        report: &NodeReport,
        peers: usize,
    ) -> bool {
        let but_paths =
            |report: &NodeReport| NodeReport { overlay: None, ..report.clone() }.annotation();
        let per_fleet = INTERVAL_PER_PEER.saturating_mul(peers.try_into().unwrap_or(u32::MAX));
        let has_news = published.is_none_or(|published| but_paths(published) != but_paths(report));
        let has_new_paths = published.is_some_and(|published| published.overlay != report.overlay);
        (has_news && take(&mut self.findings, INTERVAL))
            || (has_new_paths && take(&mut self.paths, INTERVAL.max(per_fleet)))
    }
}

fn take(full_at: &mut Instant, cost: Duration) -> bool {
    let now = Instant::now();
    let has_token = *full_at <= now + BURST;
    if has_token {
        *full_at = now.max(*full_at) + cost;
    }
    has_token
}

#[cfg(test)]
mod tests {
    use cluster::node_report::OverlayReport;

    use super::*;

    fn relaying(relayed: usize) -> NodeReport {
        let overlay = Some(OverlayReport { relayed, ..OverlayReport::default() });
        NodeReport { overlay, ..NodeReport::default() }
    }

    /// With a look every ten seconds, at which the report is `at(look)`.
    async fn writes_in_ten_hours(peers: usize, at: fn(usize) -> NodeReport) -> usize {
        let mut limit = RateLimit::new();
        let mut published = at(0);
        let mut writes = 0;
        for look in 1..3600 {
            if limit.admits(Some(&published), &at(look), peers) {
                published = at(look);
                writes += 1;
            }
            tokio::time::advance(Duration::from_secs(10)).await;
        }
        writes
    }

    #[tokio::test(start_paused = true)]
    async fn a_report_that_stays_is_never_written_and_one_that_flaps_seldom() {
        assert_eq!(writes_in_ten_hours(5, |_| relaying(1)).await, 0);
        assert_eq!(writes_in_ten_hours(5, relaying).await, 305);
        assert_eq!(writes_in_ten_hours(3000, relaying).await, 7);
        let findings = |omitted_findings| NodeReport { omitted_findings, ..relaying(0) };
        assert_eq!(writes_in_ten_hours(3000, findings).await, 305);
    }

    #[tokio::test(start_paused = true)]
    async fn restless_paths_do_not_hold_back_a_finding() {
        let mut limit = RateLimit::new();
        let mut admits = |report| limit.admits(Some(&relaying(0)), &report, 3000);
        assert!(admits(relaying(1)) && !admits(relaying(2)));
        assert!(admits(NodeReport { omitted_findings: 1, ..relaying(2) }));
    }
}
