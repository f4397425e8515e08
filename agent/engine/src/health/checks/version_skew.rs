//! kubelet's version skew from the control plane.

use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let cluster = context.access().await?.cluster.version;
    let Some(release) = &context.ledger.release else {
        return Ok(Outcome::skip("no kubelet is installed yet"));
    };
    let kubelet = release.version;
    let fits = model::checks::version_skew(kubelet, cluster);
    Ok(Outcome::of(fits.map(|()| format!("kubelet {kubelet} fits the cluster's {cluster}"))))
}
