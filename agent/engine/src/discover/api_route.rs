//! How a node of the overlay reaches an API server whose endpoint is private: by a route of its
//! site if there is one, else through the tunnel, and until that is up through a hub.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use model::cluster::{Connection, only_private, sorted_ipv4};
use model::config::Config;
use model::{Problem, Result};
use net::{ApiRoute, ProxyConfig};

use super::enrolment;
use crate::state::StateDir;

/// Behind a NAT, packets for a private address simply vanish.
pub(super) const DIRECT: Duration = Duration::from_secs(3);
const INDIRECT: Duration = Duration::from_secs(8);
const HEAD_START: Duration = Duration::from_millis(500);

pub async fn addresses(connection: &Connection) -> Result<Vec<Ipv4Addr>> {
    Ok(sorted_ipv4(&net::resolve(&connection.host_and_port().0).await?))
}

/// Empty for an endpoint on the internet.
pub(super) async fn private_addresses(connection: &Connection) -> Result<Vec<Ipv4Addr>> {
    Ok(only_private(&net::resolve(&connection.host_and_port().0).await?))
}

/// Brings `connection.tunnelled` up to date, and gives the route that works right now. A node that has
/// taken to the tunnel stays with it. `own` is its overlay address, if it has one yet.
pub(crate) async fn find(
    connection: &mut Connection,
    hubs: &[String],
    own: Option<Ipv4Addr>,
    proxy: &ProxyConfig,
) -> Result<Option<ApiRoute>> {
    let is_settled = !connection.tunnelled.is_empty();
    let private = match private_addresses(connection).await {
        // A proxy may know the name.
        Err(_) if !is_settled => Vec::new(),
        found => found?,
    };
    if private.is_empty() {
        if connection.redirected.is_empty() {
            connection.tunnelled.clear();
        }
        return Ok(None);
    }
    let cause = if is_settled {
        "the tunnel does not lead there".to_owned()
    } else {
        let Err(why) = cluster::reach(connection, None, DIRECT, proxy).await else {
            return Ok(None);
        };
        format!("{}: {}", why.what, why.cause)
    };

    let tunnel = own.map(|own| ApiRoute::From(own.into()));
    let route = first_working(connection, hubs, tunnel).await.ok_or_else(|| {
        Problem::new(
            "cannot reach the cluster's private API endpoint",
            format!("{cause}; and no hub passes connections on to it"),
            "Check that a hub runs and reaches the API server, and set spec.gateway.enrolmentPassthrough \
             to true on it. Or give the cluster a public endpoint too.",
        )
    })?;
    connection.tunnelled = private;
    connection.redirected.clear();
    Ok(Some(route))
}

/// The first that leads to this cluster's API server.
pub(super) async fn first_working(
    connection: &Connection,
    hubs: &[String],
    tunnel: Option<ApiRoute>,
) -> Option<ApiRoute> {
    let head_start = HEAD_START * tunnel.is_some().into();
    let try_route = async |route| {
        cluster::reach(connection, Some(&route), INDIRECT, &ProxyConfig::direct())
            .await
            .map(|()| route)
    };
    let through_hub = async |hub: &String| {
        tokio::time::sleep(head_start).await;
        let servers = net::resolve_with_port(hub).await?;
        try_route(ApiRoute::Through { name: connection.host_and_port().0, servers }).await
    };
    let through_tunnel = tunnel.map(|route| try_route(route).boxed_local());
    let hubs = enrolment::known_hubs(hubs);
    let through_hubs = hubs.iter().map(|hub| through_hub(hub).boxed_local());
    let routes: Vec<_> = through_tunnel.into_iter().chain(through_hubs).collect();
    if routes.is_empty() { None } else { select_ok(routes).await.ok().map(|(route, _)| route) }
}

/// The route to the API server for now, where that is not the direct one.
pub(crate) async fn for_join(
    connection: &mut Connection,
    config: &Config,
    identity: &identity::Identity,
) -> Result<Option<ApiRoute>> {
    if config.hubs.is_empty() {
        return Ok(None);
    }
    (connection.tunnelled, connection.redirected) = match StateDir::system().connection() {
        Some(earlier) if earlier.endpoint == connection.endpoint => {
            (earlier.tunnelled, earlier.redirected)
        }
        _ => Default::default(),
    };
    let assignment = enrolment::load_saved(config.hubs.clone(), &identity.profile().node_name);
    find(
        connection,
        &config.hubs,
        assignment.map(|assignment| assignment.tunnel.address),
        identity.proxy(),
    )
    .await
}
