//! The addresses behind the `kubernetes` Service. Pods reach the API server at these, not by its name.
//! A call to the Service tries only one of them, and they may lie in subnets with different routes.

use std::net::{IpAddr, SocketAddr};

use cluster::NodeClient;
use futures::future::try_join_all;
use model::resource::Tunnel;
use model::{Problem, Result};

const OVERLAY_FIX: &str = "Run `nodegraft hub check`. The hubs need every CIDR of the VPC in spec.gateway.networks, \
                           and on EKS the route table of each of the cluster's subnets.";

/// Says which they are.
pub async fn reach_all(api: &NodeClient, tunnel: Option<&Tunnel>) -> Result<String> {
    let reach = async |address: &SocketAddr| {
        let leads_there =
            |tunnel: &&Tunnel| matches!(address.ip(), IpAddr::V4(to) if tunnel.leads_to(to));
        let source = tunnel.filter(leads_there).map(|tunnel| tunnel.address);
        match net::dial_from(source, &address.to_string()).await {
            Ok(_) => Ok(address.to_string()),
            Err(problem) if tunnel.is_some() => Err(problem.fixed_by(OVERLAY_FIX)),
            Err(problem) => Err(problem),
        }
    };
    let addresses = api.endpoints("default", "kubernetes").await?;
    let reached = try_join_all(addresses.iter().map(reach)).await.map_err(|problem: Problem| {
        problem.during("one of the API server's addresses is out of this node's reach")
    })?;
    Ok(format!("{} can be reached", reached.join(", ")))
}
