//! Labels the Nodes that a pool's `allow` has admitted. Any node can take a pool's ordinary label, and
//! would then be sent that pool's pods and their Secrets.

use std::time::Duration;

use cluster::failure_log::FailureLog;
use cluster::overlay_peers::{PeerSpec, explain};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, ResourceExt};
use model::Result;
use model::pool::RESTRICTED_LABEL;
use serde_json::json;
use tokio::time::sleep;

use super::peer_cache::PeerCache;
use crate::backoff::WatchBackoff;

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);

/// What the label is to be. One that an administrator has set for the node's own pool stays.
fn wanted<'a>(peer: &'a PeerSpec, present: Option<&'a str>) -> Option<&'a str> {
    let pool = peer.pool.as_deref()?;
    let is_vouched_for = peer.admitted || present == Some(pool);
    if peer.is_enrolled() && is_vouched_for { Some(pool) } else { None }
}

pub async fn keep(client: &kube::Client, peers: &PeerCache) {
    let api = Api::<PartialObjectMeta<Node>>::all(client.clone());
    let (nodes, writer) = reflector::store();
    let events = watcher(api.clone(), watcher::Config::default())
        .backoff(WatchBackoff::default())
        .modify(|node| {
            node.managed_fields_mut().clear();
            node.annotations_mut().clear();
            node.labels_mut().retain(|key, _| key == RESTRICTED_LABEL);
        })
        .reflect(writer);
    let correct = async {
        let mut failures = FailureLog::default();
        loop {
            let mut outcome = Ok(());
            for node in nodes.state() {
                outcome = outcome.and(label(&api, peers, &node).await);
            }
            let pause = if outcome.is_ok() { INTERVAL } else { RETRY };
            failures
                .report(outcome.map_err(|problem| problem.during("cannot label a pool's Node")));
            sleep(pause).await;
        }
    };
    tokio::select! {
        () = events.for_each(async |_| ()) => {}
        () = correct => {}
    }
}

async fn label(
    api: &Api<PartialObjectMeta<Node>>,
    peers: &PeerCache,
    node: &PartialObjectMeta<Node>,
) -> Result<()> {
    let name = node.name_any();
    let Some(peer) = peers.get(&name) else { return Ok(()) };
    let present = node.labels().get(RESTRICTED_LABEL).map(String::as_str);
    let wanted = wanted(&peer, present);
    if wanted == present {
        return Ok(());
    }
    let patch = json!({"metadata": {"uid": node.uid(), "labels": {RESTRICTED_LABEL: wanted}}});
    api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop).map_err(explain)
}
