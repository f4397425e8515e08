//! `OverlayClaim` objects. Each is named after the range or key that it reserves, so the API server
//! itself makes sure that there is one owner.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use mesh::map::Key;
use model::Result;
use model::config::Subnet;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::subnets;
use cluster::overlay_peers::{
    PeerRecords, PeerSpec, Record, RecordApi, RecordSpec, cidrs_overlap, explain,
};

/// A list for each enrolment would swamp the API server when a fleet enrols at once.
const LIST_SERVES_FOR: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Claim {
    owner: String,
    freed_at: Option<Timestamp>,
}

impl RecordSpec for Claim {
    const KIND: &str = "OverlayClaim";
}

pub fn of_range(range: Ipv4Net) -> String {
    format!("{}-{}", range.network(), range.prefix_len())
}

/// Probes name their sender by the start of its key, so that much has to be unique.
pub fn of_key(key: Key) -> String {
    format!("key-{}", hex::encode(mesh::probe::sender_of(&key)))
}

/// Each claimed range with its owner.
type Taken = Arc<BTreeMap<Ipv4Net, String>>;

/// A range of another size, from another nodePrefix, has another name but may overlap.
fn is_contested(taken: &Taken, block: &Ipv4Net, owner: &str) -> bool {
    taken.get(block).is_some_and(|holder| holder != owner)
        || taken.iter().any(|(other, holder)| cidrs_overlap(other, block) && holder != owner)
}

/// A revoked peer's addresses stay its own while it has a Node, whose pods may still have them.
fn needed_by(peer: &PeerSpec, has_node: bool) -> Vec<String> {
    let key = if peer.revoked { None } else { peer.key };
    if key.is_none() && !has_node {
        return Vec::new();
    }
    let ranges = peer.pod_cidr.into_iter().chain(peer.address.map(Ipv4Net::from));
    ranges.map(of_range).chain(key.map(of_key)).collect()
}

/// The block that a name had before.
#[derive(Clone, Copy)]
pub enum Earlier {
    /// Its record is enrolled with it, so it gives way to nobody.
    InUse(Ipv4Net),
    Freed(Ipv4Net),
}

impl Earlier {
    pub fn block(self) -> Ipv4Net {
        let (Self::InUse(block) | Self::Freed(block)) = self;
        block
    }
}

pub struct Claims {
    api: RecordApi<Claim>,
    /// The last list, and when it was asked for.
    latest: Mutex<Option<(Instant, Taken)>>,
}

impl Claims {
    pub fn new(client: kube::Client) -> Self {
        Self { api: RecordApi::new(client), latest: Mutex::default() }
    }

    /// Says whether `owner` has the claim now. One of its own that was resting is taken up again.
    pub async fn hold(&self, name: &str, owner: &str) -> Result<bool> {
        let held = async |claim: Option<Claim>| match claim {
            Some(claim) if claim.owner != owner => Ok(claim),
            _ => Ok(Claim { owner: owner.to_owned(), freed_at: None }),
        };
        Ok(self.api.compare_and_swap(name, held).await?.owner == owner)
    }

    /// Gives a claim up with no quarantine. If that fails, it rests like any other.
    pub async fn release(&self, name: &str) {
        let _ = self.api.delete(name, &DeleteParams::default()).await;
    }

    /// Like [`Self::hold`], for a range. Of two replicas that claim overlapping ranges at once, at
    /// least one sees the other's claim afterwards, and gives way. Its own claim then rests like any
    /// unused one: deleting it could take it from under a replica that enrols the same name.
    async fn take(&self, block: Ipv4Net, owner: &str) -> Result<bool> {
        Ok(self.hold(&of_range(block), owner).await? && self.rivals(block, owner).await?.is_empty())
    }

    /// The other owners of claims that overlap a block whose own claim is `owner`'s.
    pub async fn rivals(&self, block: Ipv4Net, owner: &str) -> Result<BTreeSet<String>> {
        if block.prefix_len() == block.max_prefix_len() {
            return Ok(BTreeSet::new());
        }
        let taken = self.taken(Duration::ZERO).await?;
        let rivals =
            taken.iter().filter(|(other, holder)| cidrs_overlap(other, &block) && *holder != owner);
        Ok(rivals.map(|(_, holder)| holder.clone()).collect())
    }

    /// Keeps the block that `owner` had if it still may, or else finds one. `reserved` are other
    /// peers' ranges, whose claims may be lost. `None` means all are taken.
    pub async fn allocate(
        &self,
        subnets: &[Subnet],
        owner: &str,
        earlier: Option<Earlier>,
        reserved: &BTreeSet<Ipv4Net>,
    ) -> Result<Option<Ipv4Net>> {
        let offered = |block: &Ipv4Net| subnets.iter().any(|subnet| subnet.cidr.contains(block));
        if let Some(Earlier::InUse(block)) = earlier
            && offered(&block)
            && self.hold(&of_range(block), owner).await?
        {
            return Ok(Some(block));
        }
        // Only a new list may say that all are taken.
        for age in [LIST_SERVES_FOR, Duration::ZERO] {
            let taken = self.taken(age).await?;
            let is_free = |block: &Ipv4Net| {
                !is_contested(&taken, block, owner)
                    && !reserved.iter().any(|other| cidrs_overlap(other, block))
            };
            // Its pods may still run in a range whose claim has outlived its record.
            let claimed = taken.iter().filter(|(_, holder)| *holder == owner);
            let own =
                earlier.map(Earlier::block).into_iter().chain(claimed.map(|(block, _)| *block));
            let new = subnets.iter().flat_map(|subnet| subnets::blocks(subnet, owner));
            for block in own.filter(offered).chain(new).filter(is_free) {
                if self.take(block, owner).await? {
                    return Ok(Some(block));
                }
            }
        }
        Ok(None)
    }

    /// From a list that was asked for no more than `age` before this call. Callers that wait for
    /// their turn share the next one.
    async fn taken(&self, age: Duration) -> Result<Taken> {
        let called = Instant::now();
        let mut latest = self.latest.lock().await;
        if let Some((_, taken)) = latest.as_ref().filter(|(asked, _)| *asked + age > called) {
            return Ok(taken.clone());
        }
        let asked = Instant::now();
        let claims = self.api.list(&ListParams::default()).await.map_err(explain)?;
        let owned = |claim: Record<Claim>| {
            Some((claim.name_any().replace('-', "/").parse().ok()?, claim.spec.owner))
        };
        let taken = Arc::new(claims.into_iter().filter_map(owned).collect());
        Ok(latest.insert((asked, taken)).1.clone())
    }

    /// Starts the quarantine of claims that no peer needs, and deletes those that have rested.
    /// `peers` is asked after the claims were listed, so a claim that changed since then is spared.
    /// Puts back the claims that peers lack, and says whether all had been lost.
    pub async fn sweep(
        &self,
        peers: impl Future<Output = Result<PeerRecords>>,
        nodes: &BTreeSet<String>,
        quarantine: Duration,
    ) -> Result<bool> {
        let claims = self.api.list(&ListParams::default()).await.map_err(explain)?;
        let mut used = BTreeMap::new();
        for (owner, peer) in peers.await? {
            for name in needed_by(&peer.spec, nodes.contains(&owner)) {
                used.insert(name, owner.clone());
            }
        }
        let listed: BTreeSet<String> = claims.iter().map(ResourceExt::name_any).collect();
        let lacking: Vec<_> = used.iter().filter(|(name, _)| !listed.contains(*name)).collect();
        let all_were_lost = !used.is_empty() && lacking.len() == used.len();
        for (name, owner) in lacking {
            self.hold(name, owner).await?;
        }
        // A new claim looks unused until its record is written.
        let (now, quarantine) = (Timestamp::now(), quarantine.max(Duration::from_secs(20)));
        for claim in claims {
            let name = claim.name_any();
            let freed_at = match (used.contains_key(&name), claim.spec.freed_at) {
                (true, Some(_)) => None,
                (false, None) => Some(now),
                (false, Some(freed))
                    if now.duration_since(freed).as_secs() >= quarantine.as_secs() as i64 =>
                {
                    let unchanged =
                        Preconditions { resource_version: claim.resource_version(), uid: None };
                    let _ = self
                        .api
                        .delete(&name, &DeleteParams::default().preconditions(unchanged))
                        .await;
                    continue;
                }
                _ => continue,
            };
            // Whatever fails here is tried again at the next sweep.
            let spec = Claim { freed_at, ..claim.spec.clone() };
            let _ =
                self.api.replace(&name, &PostParams::default(), &Record { spec, ..claim }).await;
        }
        Ok(all_were_lost)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revoked_peer_needs_its_ranges_until_its_node_is_gone() {
        let peer = PeerSpec {
            address: "10.1.0.5".parse().ok(),
            pod_cidr: "10.2.7.0/24".parse().ok(),
            revoked: true,
            ..PeerSpec::blank(mesh::map::Role::Node)
        };
        assert_eq!(needed_by(&peer, true), ["10.2.7.0-24", "10.1.0.5-32"]);
        assert!(needed_by(&peer, false).is_empty());
        let enrolled = PeerSpec { revoked: false, key: Some(Key([1; 32])), ..peer };
        assert_eq!(needed_by(&enrolled, false).len(), 3);
    }

    #[test]
    fn a_range_is_contested_by_any_overlapping_claim_of_another() {
        let claims = [("10.0.0.0/24", "a"), ("10.0.1.128/25", "b")];
        let taken: Taken =
            Arc::new(claims.map(|(range, owner)| (range.parse().unwrap(), owner.into())).into());
        for (block, owner, contested) in [
            ("10.0.0.0/24", "a", false),
            ("10.0.0.0/25", "a", false),
            ("10.0.0.0/24", "c", true),
            ("10.0.0.128/25", "c", true),
            ("10.0.1.0/24", "c", true),
            ("10.0.1.0/25", "c", false),
        ] {
            assert_eq!(is_contested(&taken, &block.parse().unwrap(), owner), contested, "{block}");
        }
    }

    #[test]
    fn what_was_stored_opens_whole() {
        kit::formats::assert_kept::<super::Claim>("1/overlay-claim.json");
    }
}
