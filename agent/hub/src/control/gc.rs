//! Collects the records of deleted Nodes, and the claims that no record needs. A peer goes only with
//! its Node, so one that is switched off for a month keeps its addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cluster::overlay_peers::Records;
use mesh::map::Role;
use model::Result;
use tokio::time::{Instant, sleep};

use super::backup::RecordSync;
use super::ipam::{self, Claims};
use super::peer_cache::PeerCache;
use super::records;

/// A machine enrols some time before its kubelet makes the Node.
const GRACE: Duration = Duration::from_secs(600);
const MIN_INTERVAL: Duration = Duration::from_secs(5);
const MAX_INTERVAL: Duration = Duration::from_secs(30);

/// Since when each peer has had neither a Node nor a connection.
type Orphans = BTreeMap<String, Instant>;

pub struct GarbageCollector<'a> {
    pub records: &'a Records,
    pub claims: &'a Claims,
    pub peers: &'a PeerCache,
    pub sync: &'a RecordSync,
    pub quarantine: Duration,
}

impl GarbageCollector<'_> {
    pub async fn run(&self) {
        let mut orphans = Orphans::new();
        loop {
            // With the records lost, every claim would look unused.
            if self.sync.is_in_sync() {
                orphans = self.collect(&orphans).await.unwrap_or_else(|problem| {
                    tracing::debug!("{}", problem.one_line());
                    Orphans::new()
                });
            }
            sleep((self.quarantine / 4).clamp(MIN_INTERVAL, MAX_INTERVAL)).await;
        }
    }

    async fn collect(&self, earlier: &Orphans) -> Result<Orphans> {
        let nodes = records::node_names(self.records).await?;
        let swept = ipam::sweep(self.claims, self.records, &nodes, self.quarantine).await?;
        if swept.all_claims_were_lost {
            self.sync.restore_quarantine().await?;
        }
        self.forget_orphans(&nodes, earlier).await
    }

    async fn forget_orphans(&self, nodes: &BTreeSet<String>, earlier: &Orphans) -> Result<Orphans> {
        let mut orphans = Orphans::new();
        for (name, record) in self.records.list().await? {
            let Some(member) = record.spec.member(&name) else { continue };
            if member.role == Role::Hub || nodes.contains(&name) || self.peers.is_connected(&name) {
                continue;
            }
            let since = earlier.get(&name).copied().unwrap_or_else(Instant::now);
            if since.elapsed() <= GRACE.min(self.quarantine) {
                orphans.insert(name, since);
            } else {
                records::forget(self.records, &member).await?;
                tracing::info!(
                    "forgot {name}, whose Node is gone; its addresses are in quarantine"
                );
            }
        }
        Ok(orphans)
    }
}
