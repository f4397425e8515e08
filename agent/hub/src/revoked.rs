//! Deletes a Node that is registered under a revoked name. A kubelet registers at each start, before
//! anything on its machine can know of a removal, and a stolen machine would never ask.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, PartialObjectMeta, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use mesh::map::Role;
use model::Result;
use tokio::time::{sleep, timeout};

use crate::api::{Pauses, explain};
use crate::rights;
use crate::switchboard::Switchboard;
use cluster::overlay_peers::{PeerRecord, PeerSpec, Records, Revocation, backup};

/// For a failed deletion, a revocation that comes after its Node, and a right that is lacking.
const RETRY: Duration = Duration::from_secs(5);

/// The Node that the name had when it was revoked is the administrator's to delete.
fn has_returned(peer: &PeerSpec, node_uid: &str) -> bool {
    let is_another = |revocation: &Revocation| revocation.node_uid.as_deref() != Some(node_uid);
    peer.revoked && peer.role == Role::Node && peer.revocation.as_ref().is_some_and(is_another)
}

/// A Node that was there before the tombstone was restored may be a replacement, which joined after
/// a `hub allow` that the backup has missed.
fn may_be_a_replacement(record: &PeerRecord, registered: Timestamp, now: Timestamp) -> bool {
    backup::is_provisional(record, now)
        && record.creation_timestamp().is_some_and(|restored| registered < restored.0)
}

pub async fn keep_out(records: &Records, board: &Switchboard) {
    while !rights::may_delete_nodes(&records.client).await {
        sleep(RETRY).await;
    }
    let api = Api::<PartialObjectMeta<Node>>::all(records.client.clone());
    let mut events =
        watcher::watcher(api, watcher::Config::default()).backoff(Pauses::default()).boxed();
    // Each Node's UID, once it has been listed whole.
    let mut nodes = BTreeMap::new();
    let mut listing = BTreeMap::new();
    let mut is_listed = false;
    // The UIDs of the Nodes whose deletion has been put off.
    let mut spared = BTreeSet::new();
    let mut reviewed = tokio::time::Instant::now();
    loop {
        let mut has_news = false;
        match timeout(RETRY, events.next()).await {
            Ok(Some(Ok(Event::Init))) => listing.clear(),
            // A finalizer holds it, and another deletion would change nothing.
            Ok(Some(Ok(Event::InitApply(node) | Event::Apply(node))))
                if node.metadata.deletion_timestamp.is_some() =>
            {
                nodes.remove(&node.name_any());
            }
            Ok(Some(Ok(Event::InitApply(node)))) => {
                listing.insert(node.name_any(), node.uid().unwrap_or_default());
            }
            Ok(Some(Ok(Event::InitDone))) => {
                nodes = std::mem::take(&mut listing);
                is_listed = true;
                has_news = true;
            }
            Ok(Some(Ok(Event::Apply(node)))) => {
                has_news =
                    nodes.insert(node.name_any(), node.uid().unwrap_or_default()) != node.uid();
            }
            Ok(Some(Ok(Event::Delete(node)))) => drop(nodes.remove(&node.name_any())),
            Ok(Some(Err(_))) | Err(_) => {}
            Ok(None) => return,
        }
        if is_listed && (has_news || reviewed.elapsed() >= RETRY) {
            for (name, peer) in board.revoked() {
                if let Err(problem) =
                    review(records, &name, &peer, nodes.get(&name), &mut spared).await
                {
                    tracing::debug!("{}", problem.one_line());
                }
            }
            reviewed = tokio::time::Instant::now();
        }
    }
}

async fn review(
    records: &Records,
    name: &str,
    peer: &PeerSpec,
    node_uid: Option<&String>,
    spared: &mut BTreeSet<String>,
) -> Result<()> {
    if peer.revocation.is_none() {
        // An earlier release revoked the name, and did not say which Node it had then.
        let revocation = Revocation { node_uid: node_uid.cloned(), ..Revocation::default() };
        let complete = |mut peer: PeerSpec| {
            if peer.revoked {
                peer.revocation.get_or_insert_with(|| revocation.clone());
            }
            peer
        };
        return records.update(name, complete).await;
    }
    match node_uid {
        Some(uid) if has_returned(peer, uid) => delete(records, name, uid, spared).await,
        _ => Ok(()),
    }
}

async fn delete(
    records: &Records,
    name: &str,
    uid: &str,
    spared: &mut BTreeSet<String>,
) -> Result<()> {
    // This replica may not have heard of a `hub allow` yet.
    let record = records.api.get(name).await.map_err(explain)?;
    if !has_returned(&record.spec, uid) {
        return Ok(());
    }
    let registered = records.node(name).await?.and_then(|node| node.creation_timestamp());
    if registered.is_some_and(|at| may_be_a_replacement(&record, at.0, Timestamp::now())) {
        if spared.insert(uid.to_owned()) {
            tracing::warn!(
                "a restored record says that {name} is revoked, so its Node will be deleted within an hour. \
                 If the name had been allowed again, run `nodegraft hub allow {name}`."
            );
        }
        return Ok(());
    }
    let same_node = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
    let nodes = Api::<Node>::all(records.client.clone());
    nodes.delete(name, &DeleteParams::default().preconditions(same_node)).await.map_err(explain)?;
    tracing::warn!("deleted the Node {name}, which has registered under a revoked name");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn revoked(role: Role, node_uid: Option<&str>) -> PeerSpec {
        let revocation = Revocation { node_uid: node_uid.map(Into::into), ..Revocation::default() };
        PeerSpec { revoked: true, revocation: Some(revocation), ..PeerSpec::blank(role) }
    }

    #[test]
    fn only_a_node_that_came_after_the_revocation_is_deleted() {
        assert!(!has_returned(&revoked(Role::Node, Some("old")), "old"));
        assert!(has_returned(&revoked(Role::Node, Some("old")), "new"));
        assert!(has_returned(&revoked(Role::Node, None), "new"));
    }

    #[test]
    fn a_name_that_is_allowed_or_a_hubs_keeps_its_node() {
        let allowed = PeerSpec { revoked: false, ..revoked(Role::Node, None) };
        assert!(!has_returned(&allowed, "new"));
        assert!(!has_returned(&revoked(Role::Hub, None), "new"));
    }

    #[test]
    fn a_revocation_by_an_earlier_release_spares_the_node_that_is_there() {
        let earlier = PeerSpec { revocation: None, ..revoked(Role::Node, None) };
        assert!(!has_returned(&earlier, "any"));
    }

    #[test]
    fn a_restored_tombstone_spares_an_older_node_for_a_while() {
        let second = |number| Timestamp::from_second(number).unwrap();
        let mut record =
            cluster::overlay_peers::RecordSpec::into_record(revoked(Role::Node, None), "a");
        record.metadata.generation = Some(1);
        record.metadata.creation_timestamp =
            Some(k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(second(100)));
        assert!(!may_be_a_replacement(&record, second(50), second(200)));
        record.annotations_mut().insert(backup::RESTORED_FROM.into(), second(10).to_string());
        assert!(may_be_a_replacement(&record, second(50), second(200)));
        assert!(!may_be_a_replacement(&record, second(150), second(200)));
        assert!(!may_be_a_replacement(&record, second(50), second(4000)));
    }
}
