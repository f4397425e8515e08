//! How a node of the overlay reaches an EKS API server whose public endpoint does not answer it, as
//! under `publicAccessCidrs`. Through a hub, it asks for the server's addresses in the VPC. The public
//! addresses are then redirected to those, through the tunnel, for kubelet and kube-proxy too.

use std::net::SocketAddr;
use std::sync::Arc;

use identity::Identity;
use model::Result;
use model::cluster::{Connection, only_private, sorted_ipv4};
use net::ApiRoute;
use tokio::time::timeout;

use super::api_route::{DIRECT, first_working};
use crate::state::{API_TIMEOUT, cluster_access};

/// Prefers the public endpoint. Brings `connection` up to date, and gives the route that works right
/// now. With none, the caller's own request says what is wrong.
pub async fn find(
    connection: &mut Connection,
    hubs: &[String],
    identity: &Arc<Identity>,
) -> Result<Option<ApiRoute>> {
    let resolved = net::resolve(&connection.host_and_port().0).await.unwrap_or_default();
    if sorted_ipv4(&resolved).is_empty() || !only_private(&resolved).is_empty() {
        return Ok(None);
    }
    let proxy = identity.proxy();
    let is_redirected = !connection.redirected.is_empty();
    // Connections from the LAN address are not redirected.
    let direct = if is_redirected && proxy.address_for(&connection.endpoint).is_none() {
        host::interfaces::default_address()?.map(ApiRoute::From)
    } else {
        None
    };
    let answers = async |connection: &Connection| {
        cluster::reach(connection, direct.as_ref(), DIRECT, proxy).await.is_ok()
    };
    if answers(connection).await {
        connection.tunnelled.clear();
        connection.redirected.clear();
        return Ok(direct);
    }

    if is_redirected {
        connection.redirected = sorted_ipv4(&resolved);
    }
    let tunnel = is_redirected.then(|| through_tunnel(connection));
    let Some(route) = first_working(connection, hubs, tunnel).await else { return Ok(None) };
    // The server itself may have been away for a moment.
    if !is_redirected && answers(connection).await {
        return Ok(None);
    }
    if learn_private_addresses(connection, &route, identity).await {
        connection.redirected = sorted_ipv4(&resolved);
    }
    Ok(Some(route))
}

/// For a connection that is redirected, and stays so while that works. EKS replaces the server's
/// addresses at an upgrade, and only the server itself tells the new private ones.
pub async fn follow(connection: &mut Connection, hubs: &[String], identity: &Arc<Identity>) {
    let Ok(resolved) = net::resolve(&connection.host_and_port().0).await else { return };
    let private = only_private(&resolved);
    if !private.is_empty() {
        connection.tunnelled = private;
        return connection.redirected.clear();
    }
    let tunnel = through_tunnel(connection);
    let learn = learn_private_addresses(connection, &tunnel, identity);
    let public = sorted_ipv4(&resolved);
    if timeout(API_TIMEOUT, learn).await != Ok(true) {
        drop(find(connection, hubs, identity).await);
    } else if !public.is_empty() {
        connection.redirected = public;
    }
}

fn through_tunnel(connection: &Connection) -> ApiRoute {
    let (name, port) = connection.host_and_port();
    let servers = connection.tunnelled.iter().map(|&address| SocketAddr::from((address, port)));
    ApiRoute::Through { name, servers: servers.collect() }
}

/// They are the endpoints of the `kubernetes` Service. False if the server does not tell.
async fn learn_private_addresses(
    connection: &mut Connection,
    route: &ApiRoute,
    identity: &Arc<Identity>,
) -> bool {
    let Ok(api) = cluster_access::client(identity, connection, Some(route)) else { return false };
    let endpoints = api.endpoints("default", "kubernetes").await.unwrap_or_default();
    let (_, port) = connection.host_and_port();
    let serving = endpoints.iter().filter(|endpoint| endpoint.port() == port);
    let private = sorted_ipv4(&Vec::from_iter(serving.map(SocketAddr::ip)));
    if private.is_empty() {
        return false;
    }
    connection.tunnelled = private;
    true
}
