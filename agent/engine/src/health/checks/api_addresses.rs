//! Whether each address behind the `kubernetes` Service answers.

use model::health::Outcome;

use crate::discover::enrolment;
use crate::health::api_addresses::reach_all;
use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let access = context.access().await?;
    let overlay = enrolment::load_saved(context.config.hubs.clone(), access.node_name());
    if overlay.is_none() && !context.config.hubs.is_empty() {
        return Ok(Outcome::pass("pods will reach them through the overlay"));
    }
    Ok(Outcome::of(reach_all(&access.api, overlay.as_ref().map(|overlay| &overlay.tunnel)).await))
}
