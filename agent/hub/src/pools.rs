//! `OverlayPool` objects. Each lists what a pool's nodes have, and every change of one is conditional
//! on its version, so replicas that enrol at once cannot pass a limit together.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use model::Result;
use model::pool::{Capacity, Limits};
use serde::{Deserialize, Serialize};

use crate::authority::Request;
use cluster::overlay_peers::{RecordApi, RecordSpec, Records};

/// Longer than a request is answered for.
const PROMISE: SignedDuration = SignedDuration::from_mins(10);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Shares {
    #[serde(default)]
    nodes: BTreeMap<String, Share>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Share {
    #[serde(flatten)]
    capacity: Capacity,
    /// Set until the node has its record. From then on the share lasts as long as that.
    #[serde(skip_serializing_if = "Option::is_none")]
    promised_until: Option<Timestamp>,
}

impl RecordSpec for Shares {
    const KIND: &str = "OverlayPool";
}

pub struct Pools {
    api: RecordApi<Shares>,
    records: Records,
    /// Spares this replica's own enrolments from undoing each other's tries.
    turn: tokio::sync::Mutex<()>,
}

impl Pools {
    pub fn new(records: &Records) -> Self {
        let api = RecordApi::new(records.client.clone());
        Self { api, records: records.clone(), turn: tokio::sync::Mutex::default() }
    }

    async fn change<T>(
        &self,
        pool: &str,
        change: impl AsyncFn(&mut Shares) -> Result<T>,
    ) -> Result<T> {
        let _turn = self.turn.lock().await;
        let outcome = std::cell::Cell::new(None);
        let changed = async |shares: Option<Shares>| {
            let mut shares = shares.unwrap_or_default();
            outcome.set(Some(change(&mut shares).await?));
            Ok(shares)
        };
        self.api.compare_and_swap(pool, changed).await?;
        Ok(outcome.into_inner().expect("the change has run"))
    }

    /// Sets room aside, or says which limit is in the way. A machine keeps the room that it has.
    pub async fn promise(
        &self,
        pool: &str,
        node: &str,
        request: &Request,
        limits: Limits,
    ) -> Result<Option<String>> {
        let capacity = request.wish.capacity;
        let promise = async |shares: &mut Shares| {
            // Listed after the shares were read, so a settled share's record is among them.
            let peers =
                self.records.list().await?.into_iter().map(|(name, peer)| (name, peer.spec));
            let members =
                peers.filter(|(_, peer)| peer.key.is_some() && peer.pool.as_deref() == Some(pool));
            let (members, now): (BTreeMap<_, _>, _) = (members.collect(), Timestamp::now());
            shares.nodes.retain(|name, share| {
                members.contains_key(name) || share.promised_until.is_some_and(|until| now < until)
            });
            // The pool's object may have been lost.
            for (name, peer) in &members {
                if let Some(capacity) = peer.capacity {
                    shares
                        .nodes
                        .entry(name.clone())
                        .or_insert(Share { capacity, promised_until: None });
                }
            }
            let others = shares.nodes.iter().filter(|(name, _)| *name != node);
            let used: Vec<_> = others.map(|(_, share)| share.capacity).collect();
            let is_member = members.contains_key(node);
            let renews =
                members.get(node).is_some_and(|peer| peer.tls_key == Some(request.tls_key()));
            let passed = limits.passed_by(&used, capacity).filter(|_| !renews);
            if passed.is_none() {
                let promised_until = (!is_member).then(|| now + PROMISE);
                shares.nodes.insert(node.to_owned(), Share { capacity, promised_until });
            }
            Ok(passed)
        };
        self.change(pool, promise).await
    }

    /// Ends the promise, whether or not the node has got its record.
    pub async fn settle(&self, pool: &str, node: &str) -> Result<()> {
        let settle = async |shares: &mut Shares| {
            shares.nodes.entry(node.to_owned()).and_modify(|share| share.promised_until = None);
            Ok(())
        };
        self.change(pool, settle).await
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        kit::formats::assert_kept::<super::Shares>("1/overlay-pool.json");
    }
}
