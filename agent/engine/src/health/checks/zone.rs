//! Whether the site of a node with autonomy has a zone of its own.

use model::autonomy::check_own_zone;
use model::config::ZONE;
use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};
use crate::services::probe;

pub async fn probe(context: &DebugContext) -> Probed {
    if context.config.autonomy.is_none() {
        return Ok(Outcome::skip("autonomy is off"));
    }
    let node = context.access().await.ok().and_then(|access| access.node());
    let labels = node.map_or(&context.config.labels, |node| &node.labels);
    let distant = probe::running_overlay().await.map(|status| status.distant_zone_peers);
    let zone = check_own_zone(labels.get(ZONE), &distant.unwrap_or_default());
    Ok(zone.map_or_else(Outcome::Warn, |zone| Outcome::pass(format!("the zone is {zone}"))))
}
