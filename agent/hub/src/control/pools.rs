//! `OverlayPool` objects. Each lists what a pool's nodes have, and every change of one is conditional
//! on its version, so replicas that enrol at once cannot exceed a limit together.

use std::collections::BTreeMap;

use cluster::overlay_peers::{PeerRecords, RecordApi, RecordSpec, Records};
use jiff::{SignedDuration, Timestamp};
use model::pool::{Capacity, Limits};
use model::{Digest, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::backup::RecordSync;
use super::denial::denied;

/// Longer than a CSR is answered for.
const RESERVATION: SignedDuration = SignedDuration::from_mins(10);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PoolUsage {
    #[serde(default)]
    nodes: BTreeMap<String, Share>,
}

impl RecordSpec for PoolUsage {
    const KIND: &str = "OverlayPool";
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Share {
    #[serde(flatten)]
    capacity: Capacity,
    /// Set until the node has its record. From then on the share lasts as long as that.
    #[serde(rename = "promisedUntil", skip_serializing_if = "Option::is_none")]
    reserved_until: Option<Timestamp>,
}

/// A machine's request for room in a pool.
pub(super) struct Reservation<'a> {
    pub pool: &'a str,
    pub node: &'a str,
    pub tls_key: Digest,
    pub capacity: Capacity,
    pub limits: Limits,
}

impl PoolUsage {
    /// Drops the shares of nodes that are gone, and adds those that were lost with the pool's object.
    fn reconcile(&mut self, members: &PeerRecords, now: Timestamp) {
        self.nodes.retain(|name, share| {
            members.contains_key(name) || share.reserved_until.is_some_and(|until| now < until)
        });
        for (name, member) in members {
            if let Some(capacity) = member.spec.capacity {
                self.nodes.entry(name.clone()).or_insert(Share { capacity, reserved_until: None });
            }
        }
    }

    fn reserve(
        &mut self,
        wanted: &Reservation<'_>,
        members: &PeerRecords,
        now: Timestamp,
    ) -> Result<()> {
        let Reservation { pool, node, capacity, .. } = *wanted;
        let member = members.get(node);
        let renews =
            member.is_some_and(|member| member.spec.tls_key.as_ref() == Some(&wanted.tls_key));
        let others = self.nodes.iter().filter(|(name, _)| *name != node);
        let used: Vec<_> = others.map(|(_, share)| share.capacity).collect();
        if !renews && let Some(limit) = wanted.limits.exceeded_by(&used, capacity) {
            return Err(denied(
                format!("the pool {pool} is full: {limit}"),
                "Raise its limits, or remove one of its nodes.",
            ));
        }
        let reserved_until = if member.is_some() { None } else { Some(now + RESERVATION) };
        self.nodes.insert(node.to_owned(), Share { capacity, reserved_until });
        Ok(())
    }
}

pub(super) struct Pools {
    api: RecordApi<PoolUsage>,
    records: Records,
    /// Spares this replica's own enrolments from conflicts with each other.
    writer: Mutex<()>,
}

impl Pools {
    pub fn new(records: &Records) -> Self {
        let api = RecordApi::new(records.client.clone());
        Self { api, records: records.clone(), writer: Mutex::default() }
    }

    /// Sets room aside, or denies the enrolment. A machine keeps the room that it has.
    pub async fn reserve(&self, wanted: &Reservation<'_>, sync: &RecordSync) -> Result<()> {
        let reserved = async |usage: Option<PoolUsage>| {
            // Listed after the usage was read, so a settled share's record is among them.
            let mut members = self.records.list().await?;
            sync.check_not_lost(&members)?;
            members.retain(|_, record| {
                record.spec.key.is_some() && record.spec.pool.as_deref() == Some(wanted.pool)
            });
            let now = Timestamp::now();
            let mut usage = usage.unwrap_or_default();
            usage.reconcile(&members, now);
            usage.reserve(wanted, &members, now)?;
            Ok(usage)
        };
        let _writer = self.writer.lock().await;
        self.api.compare_and_swap(wanted.pool, reserved).await.map(drop)
    }

    /// Ends the reservation, whether or not the node has got its record.
    pub async fn settle(&self, pool: &str, node: &str) -> Result<()> {
        let settled = async |usage: Option<PoolUsage>| {
            let mut usage = usage.unwrap_or_default();
            if let Some(share) = usage.nodes.get_mut(node) {
                share.reserved_until = None;
            }
            Ok(usage)
        };
        let _writer = self.writer.lock().await;
        self.api.compare_and_swap(pool, settled).await.map(drop)
    }
}
