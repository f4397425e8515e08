//! Writes lost records and their claims back into the cluster.

use futures::{StreamExt, TryStreamExt, stream};
use ipnet::Ipv4Net;
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams, Preconditions};
use model::Result;

use crate::api::{Record, explain, is_conflict};
use crate::claims::{self, Claims};
use crate::records;
use crate::restore_plan::RestorePlan;
use cluster::overlay_peers::backup::{Backup, RESTORED_FROM};
use cluster::overlay_peers::{PeerRecord, PeerRecords, PeerSpec, RecordSpec, Records};

const AT_ONCE: usize = 16;

pub struct Restorer<'a> {
    pub records: &'a Records,
    pub claims: &'a Claims,
    pub backup: &'a Backup,
}

impl Restorer<'_> {
    /// It may be cut off and repeated.
    pub async fn restore(&self, live: &PeerRecords) -> Result<()> {
        let restoration = RestorePlan::new(self.backup, live);
        let replaced = restoration.nodes.iter().map(|(name, _)| name);
        for record in replaced.chain(&restoration.obsolete).filter_map(|name| live.get(name)) {
            self.withdraw(record).await?;
        }
        stream::iter(&restoration.nodes)
            .map(Ok)
            .try_for_each_concurrent(AT_ONCE, |(name, peer)| self.create(name, peer))
            .await?;
        self.restore_quarantine().await?;
        for (name, peer) in &restoration.hubs {
            match live.get(name) {
                Some(record) => self.correct_hub(record, peer).await?,
                None => self.create(name, peer).await?,
            }
        }
        if !restoration.hubs.is_empty() {
            let count = restoration.nodes.len() + restoration.hubs.len();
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
                for range in entry.peer.cidrs() {
                    self.claims.hold(&claims::of_range(range), name).await?;
                }
            }
        }
        for (range, quarantined) in &self.backup.quarantined {
            self.claims.hold(&claims::of_range(*range), &quarantined.owner).await?;
        }
        Ok(())
    }

    async fn withdraw(&self, record: &PeerRecord) -> Result<()> {
        let name = record.name_any();
        let unchanged = Preconditions { resource_version: record.resource_version(), uid: None };
        let options = DeleteParams::default().preconditions(unchanged);
        match self.records.api.delete(&name, &options).await {
            // Another replica is restoring too.
            Err(kube::Error::Api(status)) if status.code == 404 => return Ok(()),
            deleted => deleted.map_err(explain)?,
        };
        // The name had given these up before the loss, and they have passed to another.
        let passed_on = self.backup.cidrs_of_others(&name);
        for range in record.spec.cidrs_in_use() {
            if passed_on.contains(&range) && self.predates_backup(record) {
                self.claims.release(&claims::of_range(range)).await;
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
        let mut record = Record { spec: peer.clone(), ..record.clone() };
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
        for range in peer.cidrs_in_use() {
            if !self.claims.hold(&claims::of_range(range), name).await?
                || self.is_used_by_another(range, name).await?
            {
                return Ok(false);
            }
        }
        self.claims.hold(&claims::of_key(member.key), name).await
    }

    /// An overlapping claim alone does not count. It may be all that is left of a replica's attempt
    /// with another nodePrefix, which gave way to this very range.
    async fn is_used_by_another(&self, range: Ipv4Net, name: &str) -> Result<bool> {
        for rival in self.claims.rivals(range, name).await? {
            let record = self.records.api.get_opt(&rival).await.map_err(explain)?;
            if record.is_some_and(|record| record.spec.uses_part_of(range)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
