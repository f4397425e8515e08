//! kubelet's serving certificate.

use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};
use crate::health::serving_certificate::{as_warning, inspect};
use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    vec![as_warning(view.serving_certificate.clone())]
}

pub async fn probe(context: &DebugContext) -> Probed {
    let cluster = &context.access().await?.cluster;
    Ok(inspect(cluster, &context.config.kubelet, context.node_address().await))
}
