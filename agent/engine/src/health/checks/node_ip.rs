//! Whether the node IP is in the cluster's remote node networks.

use std::net::IpAddr;

use ipnet::IpNet;
use model::Problem;
use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let connection = &context.access().await?.cluster.connection;
    if connection.node_networks.is_empty() {
        return Ok(Outcome::skip("the cluster names no remote node networks"));
    }
    if let Some(address) = context.node_address().await {
        return Ok(judge(address, &connection.node_networks));
    }
    if !context.config.hubs.is_empty() {
        return Ok(Outcome::skip("the hub has not assigned an address yet"));
    }
    Ok(match model::checks::node_address(&context.facts, &context.config.kubelet, connection) {
        Ok(Some(address)) => judge(address, &connection.node_networks),
        Ok(None) => Outcome::pass("its address is in the remote node networks"),
        Err(problem) => Outcome::Fail(problem),
    })
}

fn judge(address: IpAddr, cidrs: &[IpNet]) -> Outcome {
    if cidrs.iter().any(|cidr| cidr.contains(&address)) {
        return Outcome::pass(format!("{address} is in the remote node networks"));
    }
    let cidrs: Vec<_> = cidrs.iter().map(ToString::to_string).collect();
    Outcome::Fail(Problem::new(
        format!(
            "the node's address {address} is outside the cluster's remote node networks ({})",
            cidrs.join(", ")
        ),
        "EKS signs no serving certificate for it, so logs and exec fail",
        "Add its network with `aws eks update-cluster-config --remote-network-config`.",
    ))
}

#[test]
fn an_address_must_be_in_one_of_the_cidrs() {
    use model::health::Verdict::{Fail, Pass};
    let cidrs = ["10.0.0.0/24", "10.1.0.0/24"].map(|cidr| cidr.parse().unwrap());
    assert_eq!(judge([10, 1, 0, 9].into(), &cidrs).verdict(), Pass);
    assert_eq!(judge([10, 2, 0, 9].into(), &cidrs).verdict(), Fail);
}
