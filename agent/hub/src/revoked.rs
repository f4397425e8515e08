//! Deletes a Node that is registered under a revoked name. A kubelet registers at each start, before
//! anything on its machine can know of a removal, and a stolen machine would never ask.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, PartialObjectMeta, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, ResourceExt};
use mesh::map::Role;
use model::Result;
use tokio::time::{sleep, timeout};

use crate::api::{Pauses, explain};
use crate::records::{Peer, Records, Revocation};
use crate::rights;
use crate::switchboard::Switchboard;

/// For a failed deletion, a revocation that comes after its Node, and a right that is lacking.
const RETRY: Duration = Duration::from_secs(5);

/// The Node that the name had when it was revoked is the administrator's to delete.
fn has_returned(peer: &Peer, node_uid: &str) -> bool {
    let is_another = |revocation: &Revocation| revocation.node_uid.as_deref() != Some(node_uid);
    peer.revoked && peer.role == Role::Node && peer.revocation.as_ref().is_some_and(is_another)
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
                if let Err(problem) = review(records, &name, &peer, nodes.get(&name)).await {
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
    peer: &Peer,
    node_uid: Option<&String>,
) -> Result<()> {
    if peer.revocation.is_none() {
        // An earlier release revoked the name, and did not say which Node it had then.
        let revocation = Revocation { node_uid: node_uid.cloned(), removed: false };
        return records.complete_revocation(name, revocation).await;
    }
    match node_uid {
        Some(uid) if has_returned(peer, uid) => delete(records, name, uid).await,
        _ => Ok(()),
    }
}

async fn delete(records: &Records, name: &str, uid: &str) -> Result<()> {
    // This replica may not have heard of a `hub allow` yet.
    let record = records.api.get(name).await.map_err(explain)?;
    if !has_returned(&record.spec, uid) {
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

    fn revoked(role: Role, node_uid: Option<&str>) -> Peer {
        let revocation = Revocation { node_uid: node_uid.map(Into::into), removed: false };
        Peer { revoked: true, revocation: Some(revocation), ..Peer::blank(role) }
    }

    #[test]
    fn only_a_node_that_came_after_the_revocation_is_deleted() {
        assert!(!has_returned(&revoked(Role::Node, Some("old")), "old"));
        assert!(has_returned(&revoked(Role::Node, Some("old")), "new"));
        assert!(has_returned(&revoked(Role::Node, None), "new"));
    }

    #[test]
    fn a_name_that_is_allowed_or_a_hubs_keeps_its_node() {
        let allowed = Peer { revoked: false, ..revoked(Role::Node, None) };
        assert!(!has_returned(&allowed, "new"));
        assert!(!has_returned(&revoked(Role::Hub, None), "new"));
    }

    #[test]
    fn a_revocation_by_an_earlier_release_spares_the_node_that_is_there() {
        let earlier = Peer { revocation: None, ..revoked(Role::Node, None) };
        assert!(!has_returned(&earlier, "any"));
    }
}
