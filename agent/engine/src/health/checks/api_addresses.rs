//! The addresses behind the `kubernetes` Service. Pods reach the API server at these, not by its name.

use std::net::{IpAddr, SocketAddr};

use futures::future::try_join_all;
use model::health::Outcome;

use crate::discover::enrolment;
use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let access = context.access().await?;
    let overlay = enrolment::load_saved(context.config.hubs.clone(), access.node_name());
    if overlay.is_none() && !context.config.hubs.is_empty() {
        return Ok(Outcome::pass("pods will reach them through the overlay"));
    }
    let reach = async |address: &SocketAddr| {
        let source = match (address.ip(), &overlay) {
            (IpAddr::V4(to), Some(overlay)) if overlay.tunnel.leads_to(to) => {
                Some(overlay.tunnel.address)
            }
            _ => None,
        };
        net::dial_from(source, &address.to_string()).await.map(|_| address.to_string())
    };
    let addresses = access.api.endpoints("default", "kubernetes").await.map_err(Outcome::Fail)?;
    let reached = try_join_all(addresses.iter().map(reach)).await;
    Ok(Outcome::of(reached.map(|all| format!("{} can be reached", all.join(", ")))))
}
