//! The changes that only a hub makes to the `OverlayPeer` records.

use std::collections::BTreeSet;

use cluster::overlay_peers::{PeerRecord, PeerSpec, Records, explain};
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, PartialObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use mesh::map::{Key, Member};
use model::components::overlay::is_marked;
use model::{Problem, Result};

use super::ipam::{Claims, key_claim};

/// A machine may have been replaced while routes pointed at it, so a few earlier ones are kept.
const MAX_INTERFACES: usize = 8;

pub(crate) fn lost() -> Problem {
    Problem::new(
        "the overlay's records are lost",
        "the cluster lacks what the hubs' backup has",
        "Run `nodegraft hub manifest | kubectl apply -f -`, and start a hub, which restores them. Then try again.",
    )
}

async fn nodes(records: &Records) -> Result<Vec<PartialObjectMeta<Node>>> {
    let api = Api::<Node>::all(records.client.clone());
    Ok(api.list_metadata(&ListParams::default().match_any()).await.map_err(explain)?.items)
}

pub(super) async fn node_names(records: &Records) -> Result<BTreeSet<String>> {
    Ok(nodes(records).await?.iter().map(ResourceExt::name_any).collect())
}

/// Whether any Node says that it is in the overlay, which outlasts a loss of the records.
pub(super) async fn has_overlay_nodes(records: &Records) -> Result<bool> {
    Ok(nodes(records).await?.iter().any(|node| is_marked(node.labels(), node.annotations())))
}

/// Deletes the record of a node that leaves, unless the name has passed to other keys or has been
/// revoked meanwhile.
pub async fn forget(records: &Records, member: &Member) -> Result<()> {
    let record = records.api.get_opt(&member.name).await.map_err(explain)?;
    let Some(record) = record.filter(|record| record.spec.key == Some(member.key)) else {
        return Ok(());
    };
    let excludes_a_removed_machine = record.spec.retired_key.is_some();
    // A record is emptied before it is deleted, so that no hub takes that for the start of a loss.
    let spec = if excludes_a_removed_machine {
        PeerSpec { key: None, tls_key: None, ..record.spec.clone() }
    } else {
        PeerSpec::blank(member.role)
    };
    let emptied = PeerRecord { spec, ..record };
    let emptied = records.api.replace(&member.name, &PostParams::default(), &emptied).await;
    let emptied = emptied.map_err(explain)?;
    if excludes_a_removed_machine {
        return Ok(());
    }
    records.api.delete_unchanged(&emptied).await.map_err(explain)
}

/// Gives a node another WireGuard key, unless its record has changed since it connected.
pub async fn rekey(records: &Records, member: &Member, key: Key) -> Result<()> {
    let name = &member.name;
    let claims = Claims::new(records.client.clone());
    let refuse =
        |cause| Problem::new(format!("{name} keeps its key"), cause, "It asks again by itself.");
    let rekeyed = async |peer: Option<PeerSpec>| {
        let is_unchanged = |peer: &PeerSpec| [Some(member.key), Some(key)].contains(&peer.key);
        let peer = peer.filter(is_unchanged).ok_or_else(|| refuse("its record has changed"))?;
        if !claims.hold(&key_claim(key), name).await? {
            return Err(refuse("another name holds the new one"));
        }
        Ok(PeerSpec { key: Some(key), ..peer })
    };
    records.api.compare_and_swap(name, rekeyed).await?;
    if member.key != key {
        claims.release(&key_claim(member.key)).await;
    }
    Ok(())
}

pub async fn note_interface(records: &Records, name: &str, interface: &str) -> Result<()> {
    let noted = |mut peer: PeerSpec| {
        peer.interfaces.retain(|earlier| earlier != interface);
        peer.interfaces.insert(0, interface.to_owned());
        peer.interfaces.truncate(MAX_INTERFACES);
        peer
    };
    records.update(name, noted).await
}
