//! Slow upkeep of the records. A peer goes only with its Node, so one that is switched off for a
//! month keeps its addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Api;
use kube::api::ListParams;
use mesh::map::Role;
use model::Result;
use model::config::HubConfig;
use tokio::time::sleep;

use crate::claims::Claims;
use crate::keeper::Keeper;
use crate::records;
use crate::switchboard::Switchboard;
use cluster::overlay_peers::Records;

/// A machine enrols some time before its kubelet makes the Node.
const GRACE: Duration = Duration::from_secs(600);

pub async fn tidy(
    config: &HubConfig,
    records: &Records,
    claims: &Claims,
    board: &Switchboard,
    keeper: &Keeper<'_>,
) {
    let (policies, mut warned) = (Api::<NetworkPolicy>::all(records.client.clone()), false);
    let (mut orphans, first) = (BTreeMap::new(), ListParams::default().limit(1));
    loop {
        // With the records lost, every claim would look unused.
        if keeper.is_certain() {
            let earlier = std::mem::take(&mut orphans);
            let tidied = async {
                let nodes = records::node_names(records).await?;
                if claims.sweep(records.list(), &nodes, config.quarantine).await? {
                    keeper.restore_quarantine().await?;
                }
                forget_deleted(records, board, &nodes, &earlier, GRACE.min(config.quarantine)).await
            };
            match tidied.await {
                Ok(remaining) => orphans = remaining,
                Err(problem) => tracing::debug!("{}", problem.one_line()),
            }
        }
        if config.builtin_pod_network
            && !warned
            && policies.list_metadata(&first).await.is_ok_and(|list| !list.items.is_empty())
        {
            tracing::warn!(
                "the cluster has NetworkPolicies, which the built-in pod network does not enforce"
            );
            warned = true;
        }
        sleep((config.quarantine / 4).clamp(Duration::from_secs(5), Duration::from_secs(30))).await;
    }
}

/// Since when each peer has had neither a Node nor a connection.
type Orphans = BTreeMap<String, Instant>;

async fn forget_deleted(
    records: &Records,
    board: &Switchboard,
    nodes: &BTreeSet<String>,
    earlier: &Orphans,
    grace: Duration,
) -> Result<Orphans> {
    let mut orphans = Orphans::new();
    for member in
        records.list().await?.into_iter().filter_map(|(name, peer)| peer.spec.member(&name))
    {
        let name = &member.name;
        if member.role == Role::Hub || nodes.contains(name) || board.is_connected(name) {
            continue;
        }
        let since = earlier.get(name).copied().unwrap_or_else(Instant::now);
        if since.elapsed() <= grace {
            orphans.insert(name.clone(), since);
        } else {
            records::forget(records, &member).await?;
            tracing::info!("forgot {name}, whose Node is gone; its addresses are in quarantine");
        }
    }
    Ok(orphans)
}
