//! When the table goes, once the API server answers again.
//!
//! kube-proxy's health says nothing of that, and it writes its stale rules again from time to time.
//! So it has synced when it has queued a change since the outage began, and written its rules since.

use std::time::Duration;

/// How long the cluster may take to call the site's pods ready again, and a running kube-proxy to
/// notice that its watch is dead.
const PATIENCE: Duration = Duration::from_secs(90);
/// kubelet waits up to five minutes before it starts a kube-proxy that has crashed.
const PATIENCE_FOR_START: Duration = Duration::from_secs(600);

/// In seconds since 1970, or 0 for never.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ProxyMetrics {
    pub last_queued: f64,
    pub last_synced: f64,
}

impl ProxyMetrics {
    /// From kube-proxy's `/metrics`. Since 1.33 it has a series for each IP family.
    pub fn parse(text: &str) -> Option<Self> {
        let gauge = |name: &str| {
            let name = format!("kubeproxy_sync_proxy_rules_{name}_timestamp_seconds");
            let mut series = text.lines().filter(|line| line.starts_with(&name));
            series.find(|line| !line.contains("IPv6"))?.rsplit(' ').next()?.parse().ok()
        };
        Some(Self { last_queued: gauge("last_queued")?, last_synced: gauge("last")? })
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Signs {
    /// In seconds since 1970.
    pub outage_began: f64,
    pub answered_for: Duration,
    pub metrics: Option<ProxyMetrics>,
    /// It has no metrics, and its rules are in the kernel.
    pub has_rules: bool,
    /// Its rules have been seen at some time, so it is this node's proxy.
    pub has_had_rules: bool,
    /// A hub has sent the catalog since the API server has been answering.
    pub is_catalog_current: bool,
    /// It is not what it was when the outage began.
    pub has_catalog_changed: bool,
    pub overrules_readiness: bool,
}

impl Signs {
    pub fn is_due(&self) -> bool {
        let has_run = self.has_rules || self.metrics.is_some_and(|it| it.last_synced > 0.0);
        let is_awaited = self.has_had_rules && !has_run;
        let patience = if is_awaited { PATIENCE_FOR_START } else { PATIENCE };
        self.answered_for >= patience || self.has_synced()
    }

    pub fn has_synced(&self) -> bool {
        let Some(ProxyMetrics { last_queued, last_synced }) = self.metrics else { return false };
        let has_heard = last_queued > self.outage_began || !self.has_catalog_changed;
        let has_synced = has_heard && last_synced > 0.0 && last_synced >= last_queued;
        // Until the site's pods are ready again, kube-proxy would refuse their calls.
        has_synced && self.is_catalog_current && !self.overrules_readiness
    }
}
