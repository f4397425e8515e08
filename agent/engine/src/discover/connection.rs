//! Follows what a cluster changes about itself: its CA, and its endpoint's addresses.

use jiff::{SignedDuration, Timestamp};
use model::cluster::Connection;
use model::repair::History;
use model::{ErrorKind, Result};

use super::discovered::Discovered;
use super::{api_redirect, api_route, eks};
use crate::resources::HostContext;

const SELDOM: SignedDuration = SignedDuration::from_hours(1);
/// With two CAs a rotation is under way, and only EKS says when it is over.
const DURING_ROTATION: SignedDuration = SignedDuration::from_mins(1);

/// The connection as it is now, where that differs. Only the daemon asks while all is well.
pub async fn changed(
    node: &Discovered<HostContext>,
    history: &mut History,
) -> Result<Option<Connection>> {
    let config = node.config()?;
    let access = node.backend.access()?;
    let in_daemon = node.backend.in_daemon;
    let known = &access.cluster.connection;
    let trouble = access.snapshot.as_ref().err();
    let now = Timestamp::now();
    let mut found = known.clone();

    let period =
        if known.ca.matches("BEGIN CERTIFICATE").count() > 1 { DURING_ROTATION } else { SELDOM };
    let is_old = std::mem::take(&mut history.ca_is_pending)
        || in_daemon && {
            let last = *history.described.get_or_insert(now);
            !(last..last + period).contains(&now)
        };
    let is_untrusted =
        trouble.is_some_and(|problem| problem.kind == ErrorKind::UntrustedCertificate);
    if config.cluster.ca.is_none() && access.identity.uses_iam() && (is_old || is_untrusted) {
        history.described = Some(now);
        let described = async {
            let credentials = access.identity.credentials().await?;
            eks::connect(&node.backend.http, &config.cluster, &credentials).await
        };
        match described.await {
            // Another endpoint is another cluster of the same name.
            Ok(fresh) if fresh.endpoint == known.endpoint => found.ca = fresh.ca,
            Err(problem) if is_untrusted => {
                return Err(problem.during("cannot look for the cluster's new CA"));
            }
            _ => {}
        }
    }

    // What fails here shows as an API server that cannot be reached.
    match &node.inputs.overlay {
        Some(_) if !known.redirected.is_empty() && (in_daemon || trouble.is_some()) => {
            api_redirect::follow(&mut found, &config.hubs, &access.identity).await;
        }
        Some(_) if !known.tunnelled.is_empty() && (in_daemon || trouble.is_some()) => {
            found.tunnelled = api_route::private_addresses(known).await.unwrap_or(found.tunnelled);
        }
        Some(overlay) if trouble.is_some() => {
            let own = Some(overlay.tunnel.address);
            drop(api_route::find(&mut found, &[], own, node.backend.proxy()).await);
            if access.identity.uses_iam() {
                drop(api_redirect::find(&mut found, &config.hubs, &access.identity).await);
            }
        }
        _ => {}
    }
    Ok(Some(found).filter(|found| found != known))
}
