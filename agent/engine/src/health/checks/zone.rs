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
    let is_unknown = !context.config.hubs.is_empty() && distant.is_none();
    let zone = check_own_zone(labels.get(ZONE), &distant.unwrap_or_default());
    if zone.is_ok() && is_unknown {
        return Ok(Outcome::skip(
            "the overlay, which finds the zone's other nodes, is not running",
        ));
    }
    Ok(zone.map_or_else(Outcome::Warn, |zone| Outcome::pass(format!("the zone is {zone}"))))
}
