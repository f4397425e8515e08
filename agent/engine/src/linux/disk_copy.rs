//! Stops a copy of a node's disk that has the original's machine ID and firmware UUID.
//!
//! To the cluster the two are alike, so the network adapter decides which is the copy. A new adapter
//! alone stops nothing, and neither does a rival alone: it takes both.

use std::path::Path;
use std::time::Duration;

use artifacts::files;
use host::images;
use host::units::{self, Unit};
use identity::Identity;
use model::Result;
use model::paths::{self, KUBELET_UNIT, OVERLAY_SOCKET_UNIT, OVERLAY_UNIT};

use crate::discover::name_claim;
use crate::discover::uplink::{self, Adapter};
use crate::state::ClusterAccess;

/// A machine that has run this long on another adapter, with no rival, is the node, and has moved.
const SETTLED: Duration = Duration::from_secs(24 * 3600);

/// Fails if this machine has turned out to be a copy, which is then treated like any other clone.
pub async fn stop_if_copy(access: &ClusterAccess) -> Result<()> {
    let noted = match uplink::adapter()? {
        Adapter::Same => Ok(()),
        Adapter::Unrecorded => uplink::record(),
        Adapter::Other => match name_claim::has_rival(access).await {
            Ok(true) => {
                stop_as_copy().await?;
                return Identity::of(access.identity.profile().clone(), access.identity.proxy())
                    .map(drop);
            }
            Ok(false) => note_if_settled().await,
            Err(problem) => Err(problem),
        },
    };
    // The node is repaired all the same, and the next reconcile tries again.
    if let Err(problem) = noted {
        tracing::debug!("{}", problem.one_line());
    }
    Ok(())
}

async fn note_if_settled() -> Result<()> {
    if Unit::look_up(KUBELET_UNIT).await?.running_for() < SETTLED {
        return Ok(());
    }
    uplink::record()
}

/// No reconcile runs once the mark is written, so kubelet stops first. The mark in turn keeps the
/// overlay's service from starting again.
async fn stop_as_copy() -> Result<()> {
    tracing::warn!(
        "stopping kubelet and the pods, because this is a copy of a node that runs on another machine"
    );
    units::stop(KUBELET_UNIT).await?;
    if let Err(problem) = images::stop_pods(|_| true).await {
        tracing::warn!("{}", problem.one_line());
    }
    let mark = format!("{}\n", jiff::Timestamp::now());
    files::write(Path::new(paths::COPY_MARK), 0o600, mark.as_bytes())?;
    for unit in [OVERLAY_SOCKET_UNIT, OVERLAY_UNIT] {
        if Unit::look_up(unit).await?.is_running() {
            units::stop(unit).await?;
        }
    }
    Ok(())
}
