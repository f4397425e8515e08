//! Writes lost records and their claims back into the cluster.

use cluster::api_error::{is_conflict, status_code};
use cluster::overlay_peers::backup::{Backup, RESTORED_FROM};
use cluster::overlay_peers::{PeerRecord, PeerRecords, PeerSpec, RecordSpec, Records, explain};
use futures::{StreamExt, TryStreamExt, stream};
use ipnet::Ipv4Net;
use kube::ResourceExt;
use kube::api::PostParams;
use model::Result;

use super::restore_plan::RestorePlan;
use crate::control::ipam::{Claims, cidr_claim, key_claim};
use crate::control::records;

const CONCURRENCY: usize = 16;

pub struct Restorer<'a> {
    pub records: &'a Records,
    pub claims: &'a Claims,
    pub backup: &'a Backup,
}

impl Restorer<'_> {
    /// It may be cut off and repeated.
    pub async fn restore(&self, live: &PeerRecords) -> Result<()> {
        let plan = RestorePlan::new(self.backup, live);
        let replaced = plan.nodes.iter().map(|(name, _)| name);
        for record in replaced.chain(&plan.obsolete).filter_map(|name| live.get(name)) {
            self.delete(record).await?;
        }
        stream::iter(&plan.nodes)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENCY, |(name, peer)| self.create(name, peer))
            .await?;
        self.restore_quarantine().await?;
        for (name, peer) in &plan.hubs {
            match live.get(name) {
                Some(record) => self.correct_hub(record, peer).await?,
                None => self.create(name, peer).await?,
            }
        }
        if !plan.hubs.is_empty() {
            let count = plan.nodes.len() + plan.hubs.len();
            let taken_at = self.backup.taken_at;
            tracing::warn!("restored {count} lost records from the backup of {taken_at:.0}");
        }
        Ok(())
    }

    /// Reserves the addresses that no enrolled peer has, and that pods may still use: those of a
    /// revoked name that has a Node, and those in quarantine, which the next sweep starts anew.
    pub async fn restore_quarantine(&self) -> Result<()> {
        let nodes = records::node_names(self.records).await?;
        for (name, entry) in self.backup.present() {
            if entry.peer.member(name).is_none() && nodes.contains(name) {
                for cidr in entry.peer.cidrs() {
                    self.claims.hold(&cidr_claim(cidr), name).await?;
                }
            }
        }
        for (cidr, quarantined) in &self.backup.quarantined {
            self.claims.hold(&cidr_claim(*cidr), &quarantined.owner).await?;
        }
        Ok(())
    }

    async fn delete(&self, record: &PeerRecord) -> Result<()> {
        let name = record.name_any();
        match self.records.api.delete_unchanged(record).await {
            // Another replica is restoring too.
            Err(error) if status_code(&error) == Some(404) => return Ok(()),
            deleted => deleted.map_err(explain)?,
        }
        // The name had given these up before the loss, and they have passed to another.
        let passed_on = self.backup.cidrs_of_others(&name);
        for cidr in record.spec.cidrs_in_use() {
            if passed_on.contains(&cidr) && self.predates_backup(record) {
                self.claims.release(&cidr_claim(cidr)).await;
            }
        }
        Ok(())
    }

    fn predates_backup(&self, record: &PeerRecord) -> bool {
        record.annotations().contains_key(RESTORED_FROM)
            || record.creation_timestamp().is_some_and(|created| created.0 < self.backup.taken_at)
    }

    /// In place, since a running hub takes the deletion of its record for a loss.
    async fn correct_hub(&self, record: &PeerRecord, peer: &PeerSpec) -> Result<()> {
        let mut record = PeerRecord { spec: peer.clone(), ..record.clone() };
        record.annotations_mut().insert(RESTORED_FROM.into(), self.backup.taken_at.to_string());
        match self.records.api.replace(&record.name_any(), &PostParams::default(), &record).await {
            Err(error) if is_conflict(&error) => Ok(()),
            replaced => replaced.map(drop).map_err(explain),
        }
    }

    pub async fn create(&self, name: &str, peer: &PeerSpec) -> Result<()> {
        let mut peer = peer.clone();
        if !self.reclaim(name, &peer).await? {
            tracing::warn!(
                "the addresses of {name} have passed to another, so it must enrol again"
            );
            peer = PeerSpec { key: None, tls_key: None, ..peer };
        }
        let mut record = peer.into_record(name);
        record.annotations_mut().insert(RESTORED_FROM.into(), self.backup.taken_at.to_string());
        match self.records.api.create(&PostParams::default(), &record).await {
            Err(error) if is_conflict(&error) => Ok(()),
            created => created.map(drop).map_err(explain),
        }
    }

    async fn reclaim(&self, name: &str, peer: &PeerSpec) -> Result<bool> {
        let Some(member) = peer.member(name) else { return Ok(true) };
        for cidr in peer.cidrs_in_use() {
            if !self.claims.hold(&cidr_claim(cidr), name).await?
                || self.is_used_by_another(cidr, name).await?
            {
                return Ok(false);
            }
        }
        self.claims.hold(&key_claim(member.key), name).await
    }

    /// An overlapping claim alone does not count. It may be all that is left of a replica's attempt
    /// with another nodePrefix, which gave way to this very CIDR.
    async fn is_used_by_another(&self, cidr: Ipv4Net, name: &str) -> Result<bool> {
        for other in self.claims.overlapping_owners(cidr, name).await? {
            let record = self.records.api.get_opt(&other).await.map_err(explain)?;
            if record.is_some_and(|record| record.spec.uses_part_of(cidr)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
