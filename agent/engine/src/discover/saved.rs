//! The inputs that last worked, from what is saved. That needs no network.

use std::sync::Arc;

use host::detect;
use host::units::Unit;
use identity::certificate::ClientCert;
use model::ledger::{Goal, Ledger};
use model::resource::Id;
use model::{Result, paths};

use super::discovered::{Discovered, Mode};
use super::{enrolment, machine};
use crate::resources::{HostContext, HostOptions};
use crate::services::probe::REGISTRATION;
use crate::state::{
    ClusterAccess, LedgerStore, NodeSnapshot, activation, cluster_access, not_joined, try_get_node,
};

/// Without a `snapshot`, the API server is asked briefly. Unless it is a dry run, the caller holds
/// the converge lock.
pub async fn load_saved(
    store: Arc<LedgerStore>,
    snapshot: Option<NodeSnapshot>,
    options: &HostOptions,
    mode: Mode,
) -> Result<Discovered<HostContext>> {
    if mode == Mode::Real && store.read(Ledger::has_joined) {
        activation::erase_spent_code(&store).await;
    }
    let ledger = store.read(Ledger::clone);
    let pins = ledger.pins().ok_or_else(not_joined)?;
    let (identity, api) = cluster_access::saved_client(&ledger)?;
    let snapshot = async {
        match snapshot {
            // That the Node is gone leads to a restart, so it is not taken on hearsay.
            None | Some(Ok(None)) => try_get_node(&api).await,
            Some(snapshot) => snapshot,
        }
    };
    let agent = ledger.entries.get(&Id::file(paths::AGENT)).and_then(|entry| entry.digest.clone());
    let (facts, snapshot) = tokio::join!(detect::facts(agent), snapshot);

    let name = identity.profile().node_name.clone();
    let latest_cert = if identity.uses_iam() { None } else { ClientCert::latest(&name) };
    let client_cert = latest_cert.map(|(cert, _)| cert);
    let context = HostContext::open(store, options, identity.proxy())?;
    let access =
        ClusterAccess { identity, api, cluster: pins.cluster.clone(), snapshot, client_cert };
    let unpinned = Discovered {
        inputs: machine::first_inputs(Goal::Joined, facts?, &ledger),
        backend: context.with_access(access),
    };
    let mut node = unpinned.pinned_to(&pins)?;
    let config = node.config()?.clone();
    node.inputs.facts.decoded_proxy_ca = host::proxy::decoded_ca(config.proxy.as_ref());
    node.inputs.overlay = enrolment::load_saved(config.hubs, &name);
    node.inputs.profile = ledger.profile;
    node.inputs.last_node_ip = ledger.last_known_good.map(|last| last.node_ip);
    Ok(node)
}

/// A kubelet that has only just started is not restarted for a missing Node. This waits until it has
/// registered, or has had its time.
pub async fn await_registration(node: Discovered<HostContext>) -> Result<Discovered<HostContext>> {
    if !matches!(node.backend.access()?.snapshot, Ok(None)) {
        return Ok(node);
    }
    let age = Unit::look_up(paths::KUBELET_UNIT).await?.running_for();
    with_fresh_snapshot(node, REGISTRATION.saturating_sub(age)).await
}

/// Waits for the Node for up to `limit`, and otherwise keeps the snapshot that there is.
pub async fn with_fresh_snapshot(
    node: Discovered<HostContext>,
    limit: std::time::Duration,
) -> Result<Discovered<HostContext>> {
    let access = node.backend.access()?;
    let Ok(seen) = tokio::time::timeout(limit, access.api.watch(|news| news.is_ok())).await else {
        return Ok(node);
    };
    let access = ClusterAccess { snapshot: Ok(Some(seen)), ..access.clone() };
    Ok(Discovered { backend: node.backend.with_access(access), ..node })
}
