//! `OverlayClaim` objects. Each is named after the CIDR or key that it reserves, so the API server
//! itself makes sure that there is one owner.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cluster::overlay_peers::{Record, RecordApi, RecordSpec, explain};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, VersionMatch};
use mesh::map::Key;
use model::Result;
use model::cidr::overlap;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::Instant;

/// A claim's prefix length, or `none`. The sweep adds it to the claims that lack it.
const PREFIX_LABEL: &str = "nodegraft.io/prefix-length";
/// A list for each enrolment would swamp the API server when a fleet enrols at once.
const MIN_REUSE: Duration = Duration::from_secs(2);
/// A slow list is reused for so many times as long as it took.
const REUSE_FACTOR: u32 = 30;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    pub owner: String,
    /// The start of its quarantine.
    pub freed_at: Option<Timestamp>,
}

impl RecordSpec for ClaimSpec {
    const KIND: &str = "OverlayClaim";

    fn labels(name: &str) -> Option<BTreeMap<String, String>> {
        let prefix = claimed_cidr(name).map_or("none".into(), |cidr| cidr.prefix_len().to_string());
        Some([(PREFIX_LABEL.into(), prefix)].into())
    }
}

fn claimed_cidr(name: &str) -> Option<Ipv4Net> {
    name.replace('-', "/").parse().ok()
}

pub(super) fn is_labelled(claim: &Record<ClaimSpec>) -> bool {
    claim.labels().contains_key(PREFIX_LABEL)
}

pub fn cidr_claim(cidr: Ipv4Net) -> String {
    format!("{}-{}", cidr.network(), cidr.prefix_len())
}

/// Probes name their sender by the start of its key, so that much has to be unique.
pub fn key_claim(key: Key) -> String {
    format!("key-{}", hex::encode(mesh::probe::key_prefix(&key)))
}

/// Each claimed CIDR with its owner.
pub(super) type CidrOwners = Arc<BTreeMap<Ipv4Net, String>>;

pub struct Claims {
    pub(super) api: RecordApi<ClaimSpec>,
    cached: Mutex<Option<CachedList>>,
}

struct CachedList {
    asked: Instant,
    took: Duration,
    owners: CidrOwners,
}

impl Claims {
    pub fn new(client: kube::Client) -> Self {
        Self { api: RecordApi::new(client), cached: Mutex::default() }
    }

    /// Says whether `owner` has the claim now. One of its own comes out of quarantine.
    pub async fn hold(&self, name: &str, owner: &str) -> Result<bool> {
        let held = async |claim: Option<ClaimSpec>| match claim {
            Some(claim) if claim.owner != owner => Ok(claim),
            _ => Ok(ClaimSpec { owner: owner.to_owned(), freed_at: None }),
        };
        Ok(self.api.compare_and_swap(name, held).await?.owner == owner)
    }

    /// Gives a claim up with no quarantine. If that fails, it is collected like any other.
    pub async fn release(&self, name: &str) {
        let _ = self.api.delete(name, &DeleteParams::default()).await;
    }

    /// Whether another's pod CIDR overlaps a block whose own claim is `owner`'s. Only one of another
    /// size can, so in most clusters this list is empty.
    pub(super) async fn is_overlapped(&self, block: Ipv4Net, owner: &str) -> Result<bool> {
        if block.prefix_len() == block.max_prefix_len() {
            return Ok(false);
        }
        let selector = format!("{PREFIX_LABEL} notin ({},32,none)", block.prefix_len());
        // The API server's cache may answer, once it has all that was claimed before this block.
        let own = self.api.get(&cidr_claim(block)).await.map_err(explain)?;
        let params = ListParams::default()
            .labels(&selector)
            .at(&own.resource_version().unwrap_or_default())
            .matching(VersionMatch::NotOlderThan);
        let others = self.api.list(&params).await.map_err(explain)?;
        let overlaps = |claim: &Record<ClaimSpec>| {
            claimed_cidr(&claim.name_any()).is_some_and(|cidr| overlap(cidr, block))
        };
        let is_overlapped = others.iter().any(|claim| claim.spec.owner != owner && overlaps(claim));
        if is_overlapped {
            self.cached.lock().await.take();
        }
        Ok(is_overlapped)
    }

    /// The other owners of claims that overlap a block whose own claim is `owner`'s.
    pub async fn overlapping_owners(
        &self,
        block: Ipv4Net,
        owner: &str,
    ) -> Result<BTreeSet<String>> {
        if block.prefix_len() == block.max_prefix_len() {
            return Ok(BTreeSet::new());
        }
        let owners = self.fresh_owners().await?;
        let others =
            owners.iter().filter(|(cidr, holder)| overlap(**cidr, block) && *holder != owner);
        Ok(others.map(|(_, holder)| holder.clone()).collect())
    }

    pub(super) async fn list(&self) -> Result<Vec<Record<ClaimSpec>>> {
        Ok(self.api.list(&ListParams::default()).await.map_err(explain)?.items)
    }

    /// From a list that was asked for after this call began.
    pub(super) async fn fresh_owners(&self) -> Result<CidrOwners> {
        self.owners(|_| Duration::ZERO).await
    }

    /// From a list of a moment ago, or an older one if lists are slow.
    pub(super) async fn recent_owners(&self) -> Result<CidrOwners> {
        self.owners(|list| MIN_REUSE.max(list.took * REUSE_FACTOR)).await
    }

    /// Callers that wait for the lock share the next list.
    async fn owners(&self, max_age: impl Fn(&CachedList) -> Duration) -> Result<CidrOwners> {
        let called = Instant::now();
        let mut cached = self.cached.lock().await;
        if let Some(list) = cached.as_ref().filter(|list| list.asked + max_age(list) > called) {
            return Ok(list.owners.clone());
        }
        let asked = Instant::now();
        let owned =
            |claim: Record<ClaimSpec>| Some((claimed_cidr(&claim.name_any())?, claim.spec.owner));
        let owners: CidrOwners =
            Arc::new(self.list().await?.into_iter().filter_map(owned).collect());
        *cached = Some(CachedList { asked, took: asked.elapsed(), owners: owners.clone() });
        Ok(owners)
    }
}
