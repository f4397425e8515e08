//! Deletes a Node that is registered under a revoked name. A kubelet registers at each start, before
//! anything on its machine can know of a removal, and a stolen machine would never ask.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cluster::overlay_peers::backup::is_provisional;
use cluster::overlay_peers::{PeerRecord, PeerSpec, Records, Revocation, explain};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, PartialObjectMeta, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use mesh::map::Role;
use model::Result;
use tokio::time::{Instant, sleep, timeout};

use super::peer_cache::PeerCache;
use super::rbac;
use crate::backoff::WatchBackoff;

/// For a failed deletion, a revocation that comes after its Node, and a missing permission.
const RESYNC: Duration = Duration::from_secs(5);

/// The Node that the name had when it was revoked is the administrator's to delete.
fn has_returned(peer: &PeerSpec, node_uid: &str) -> bool {
    let is_another = |revocation: &Revocation| revocation.node_uid.as_deref() != Some(node_uid);
    peer.revoked && peer.role == Role::Node && peer.revocation.as_ref().is_some_and(is_another)
}

/// A Node that was there before the tombstone was restored may be a replacement, which joined after
/// a `hub allow` that the backup has missed.
fn may_be_a_replacement(record: &PeerRecord, registered: Timestamp, now: Timestamp) -> bool {
    is_provisional(record, now)
        && record.creation_timestamp().is_some_and(|restored| registered < restored.0)
}

/// The UID of each Node, by name.
#[derive(Default)]
struct NodeUids {
    /// `None` until the first list is complete.
    current: Option<BTreeMap<String, String>>,
    listing: BTreeMap<String, String>,
}

impl NodeUids {
    /// Says whether there may be a new Node.
    fn apply(&mut self, event: Event<PartialObjectMeta<Node>>) -> bool {
        match event {
            Event::Init => self.listing.clear(),
            // A finalizer holds it, and another deletion would change nothing.
            Event::InitApply(node) | Event::Apply(node)
                if node.metadata.deletion_timestamp.is_some() =>
            {
                self.remove(&node.name_any());
            }
            Event::Delete(node) => self.remove(&node.name_any()),
            Event::InitApply(node) => {
                self.listing.insert(node.name_any(), node.uid().unwrap_or_default());
            }
            Event::InitDone => {
                self.current = Some(std::mem::take(&mut self.listing));
                return true;
            }
            Event::Apply(node) => {
                let Some(current) = &mut self.current else { return false };
                return current.insert(node.name_any(), node.uid().unwrap_or_default())
                    != node.uid();
            }
        }
        false
    }

    fn remove(&mut self, name: &str) {
        if let Some(current) = &mut self.current {
            current.remove(name);
        }
    }
}

pub async fn delete_returned(records: &Records, peers: &PeerCache) {
    while !rbac::may_delete_nodes(&records.client).await {
        sleep(RESYNC).await;
    }
    let api = Api::<PartialObjectMeta<Node>>::all(records.client.clone());
    let mut events =
        watcher::watcher(api, watcher::Config::default()).backoff(WatchBackoff::default()).boxed();
    let mut nodes = NodeUids::default();
    let mut deleter = Deleter { records, postponed: BTreeSet::new() };
    let mut reconciled_at = Instant::now();
    loop {
        let has_new_node = match timeout(RESYNC, events.next()).await {
            Ok(Some(Ok(event))) => nodes.apply(event),
            Ok(Some(Err(_))) | Err(_) => false,
            Ok(None) => return,
        };
        if let Some(uids) = &nodes.current
            && (has_new_node || reconciled_at.elapsed() >= RESYNC)
        {
            deleter.reconcile(&peers.revoked(), uids).await;
            reconciled_at = Instant::now();
        }
    }
}

struct Deleter<'a> {
    records: &'a Records,
    /// The UIDs of the Nodes whose deletion has been put off, with a warning.
    postponed: BTreeSet<String>,
}

impl Deleter<'_> {
    async fn reconcile(
        &mut self,
        revoked: &BTreeMap<String, PeerSpec>,
        uids: &BTreeMap<String, String>,
    ) {
        self.postponed.retain(|postponed| uids.values().any(|uid| uid == postponed));
        for (name, peer) in revoked {
            let outcome = match uids.get(name) {
                uid if peer.revocation.is_none() => self.complete_revocation(name, uid).await,
                Some(uid) if has_returned(peer, uid) => self.delete(name, uid).await,
                _ => Ok(()),
            };
            if let Err(problem) = outcome {
                tracing::debug!("{}", problem.one_line());
            }
        }
    }

    /// An earlier release revoked the name, and did not say which Node it had then.
    async fn complete_revocation(&self, name: &str, node_uid: Option<&String>) -> Result<()> {
        let completed = |mut peer: PeerSpec| {
            if peer.revoked && peer.revocation.is_none() {
                peer.revocation =
                    Some(Revocation { node_uid: node_uid.cloned(), ..Revocation::default() });
            }
            peer
        };
        self.records.update(name, completed).await
    }

    async fn delete(&mut self, name: &str, uid: &str) -> Result<()> {
        // This replica may not have heard of a `hub allow` yet.
        let record = self.records.api.get(name).await.map_err(explain)?;
        if !has_returned(&record.spec, uid) {
            return Ok(());
        }
        let registered = self.records.node(name).await?.and_then(|node| node.creation_timestamp());
        if registered.is_some_and(|at| may_be_a_replacement(&record, at.0, Timestamp::now())) {
            if self.postponed.insert(uid.to_owned()) {
                tracing::warn!(
                    "a restored record says that {name} is revoked, so its Node will be deleted within an hour. \
                     If the name had been allowed again, run `nodegraft hub allow {name}`."
                );
            }
            return Ok(());
        }
        let same_node = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        let params = DeleteParams::default().preconditions(same_node);
        let nodes = Api::<Node>::all(self.records.client.clone());
        nodes.delete(name, &params).await.map_err(explain)?;
        tracing::warn!("deleted the Node {name}, which has registered under a revoked name");
        Ok(())
    }
}
