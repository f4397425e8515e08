//! Writes lost records and their claims back into the cluster.

use futures::{StreamExt, TryStreamExt, stream};
use kube::ResourceExt;
use kube::api::{DeleteParams, PostParams, Preconditions};
use model::Result;

use crate::api::{self, Record, explain, is_conflict};
use crate::backup::{Backup, Live, RESTORED_FROM};
use crate::claims::{self, Claims};
use crate::records::{KIND, Peer, Records};

const AT_ONCE: usize = 16;

pub struct Restorer<'a> {
    pub records: &'a Records,
    pub claims: &'a Claims,
    pub backup: &'a Backup,
}

impl Restorer<'_> {
    /// It may be cut off and repeated.
    pub async fn restore(&self, live: &Live) -> Result<()> {
        let restoration = self.backup.restoration(live);
        let replaced = restoration.nodes.iter().chain(&restoration.hubs).map(|(name, _)| name);
        for record in replaced.chain(&restoration.obsolete).filter_map(|name| live.get(name)) {
            self.withdraw(record).await?;
        }
        for records in [&restoration.nodes, &restoration.hubs] {
            stream::iter(records)
                .map(Ok)
                .try_for_each_concurrent(AT_ONCE, |(name, peer)| self.create(name, peer))
                .await?;
        }
        if !restoration.hubs.is_empty() {
            let count = restoration.nodes.len() + restoration.hubs.len();
            let taken_at = self.backup.taken_at;
            tracing::warn!("restored {count} lost records from the backup of {taken_at:.0}");
        }
        self.restore_quarantine().await
    }

    /// The next sweep finds these claims unused, and starts their quarantine anew.
    pub async fn restore_quarantine(&self) -> Result<()> {
        for (range, quarantined) in &self.backup.quarantined {
            self.claims.take(*range, &quarantined.owner).await?;
        }
        Ok(())
    }

    async fn withdraw(&self, record: &Record<Peer>) -> Result<()> {
        let unchanged = Preconditions { resource_version: record.resource_version(), uid: None };
        let options = DeleteParams::default().preconditions(unchanged);
        self.records.api.delete(&record.name_any(), &options).await.map_err(explain)?;
        // What an older backup said was out of date before the loss, so no pod uses it.
        if record.annotations().contains_key(RESTORED_FROM) {
            for range in record.spec.ranges_in_use() {
                self.claims.release(&claims::of_range(range)).await;
            }
        }
        Ok(())
    }

    pub async fn create(&self, name: &str, peer: &Peer) -> Result<()> {
        let mut peer = peer.clone();
        if !self.reclaim(name, &peer).await? {
            tracing::warn!(
                "the addresses of {name} have passed to another, so it must enrol again"
            );
            peer = Peer { key: None, tls_key: None, ..peer };
        }
        let mut record = Record::new(name, &api::resource(KIND), peer);
        record.annotations_mut().insert(RESTORED_FROM.into(), self.backup.taken_at.to_string());
        match self.records.api.create(&PostParams::default(), &record).await {
            Err(error) if is_conflict(&error) => Ok(()),
            created => created.map(drop).map_err(explain),
        }
    }

    async fn reclaim(&self, name: &str, peer: &Peer) -> Result<bool> {
        let Some(member) = peer.member(name) else { return Ok(true) };
        for range in peer.ranges_in_use() {
            if !self.claims.take(range, name).await? {
                return Ok(false);
            }
        }
        self.claims.hold(&claims::of_key(member.key), name).await
    }
}
