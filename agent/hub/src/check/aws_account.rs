//! The checks of the AWS account. With these wrong, a hub still enrols and relays.

use std::collections::BTreeSet;

use aws::ec2::Write;
use cluster::overlay_peers::Records;
use futures::future::try_join_all;
use ipnet::IpNet;
use model::config::{EksCluster, HubConfig};
use model::health::Check;
use model::pool::Subnet;
use model::{Problem, Result};
use serde_json::json;

use crate::gateway::{Ec2Vpc, OverlayRoute, RouteState, Vpc, VpcRoutes};

pub async fn aws_account(
    config: &HubConfig,
    vpc: Option<&Ec2Vpc>,
    records: Option<&Records>,
) -> Vec<Check> {
    let has_tables = !config.route_tables.is_empty();
    let tables = async {
        const NAME: &str = "route-tables";
        match vpc {
            Some(vpc) if has_tables => {
                Check::new(NAME, route_tables(&VpcRoutes::new(vpc.clone(), config), records).await)
            }
            _ => Check::skipped(NAME, "spec.gateway.routeTableIds lists none"),
        }
    };
    let interface = async {
        const NAME: &str = "source-destination-check";
        match vpc {
            Some(vpc) if has_tables || config.interface.is_some() => {
                Check::new(NAME, source_destination_check(vpc).await)
            }
            _ => Check::skipped(NAME, "no route table or interface is named"),
        }
    };
    let networks = async {
        const NAME: &str = "remote-networks";
        let Some(Ec2Vpc { role, .. }) = vpc else {
            return Check::skipped(NAME, "spec.cluster names no EKS cluster");
        };
        let outcome = role.describe_cluster().await.and_then(|description| {
            remote_networks(&role.cluster, description.remote_networks(), config)
        });
        Check::new(NAME, outcome)
    };
    let (tables, interface, networks) = tokio::join!(tables, interface, networks);
    vec![tables, interface, networks]
}

pub async fn route_tables(
    routes: &VpcRoutes<impl Vpc>,
    records: Option<&Records>,
) -> Result<String> {
    let mut hub_interfaces = BTreeSet::new();
    if let Some(records) = records {
        let live = records.list().await?;
        hub_interfaces.extend(live.into_values().flat_map(|record| record.spec.interfaces));
    }
    let mut observed = routes.observe(&hub_interfaces).await?;

    let by_table = observed.chunk_by(|first, second| first.table == second.table);
    let dry_runs = by_table.flat_map(|table| {
        [Write::Create, Write::Replace].map(|write| routes.vpc.write_route(write, &table[0], true))
    });
    try_join_all(dry_runs).await?;

    if records.is_none() {
        observed.retain(|route| !may_be_at_another_hub(route));
    }
    routes.check_none_foreign(&observed).await?;
    let missing = observed.iter().filter(|route| route.state == RouteState::Missing).count();
    let tables = routes.table_ids.join(", ");
    Ok(match missing {
        0 => format!("the hub may write {tables}, and no other route conflicts"),
        _ => format!("the hub may write {tables}, where the gateway has {missing} routes to make"),
    })
}

/// Without the records, another hub's interface cannot be told from any other.
fn may_be_at_another_hub(route: &OverlayRoute) -> bool {
    matches!(&route.state, RouteState::Foreign(foreign) if foreign.target.starts_with("eni-"))
}

pub async fn source_destination_check(vpc: &impl Vpc) -> Result<String> {
    let interface = vpc.interface().await?;
    if !vpc.has_source_destination_check().await? {
        return Ok(format!("{interface} may forward"));
    }
    Err(Problem::new(
        "EC2 drops what the hub forwards",
        format!("the source/destination check of {interface} is on"),
        format!(
            "Run `aws ec2 modify-network-interface-attribute --region {} \
             --network-interface-id {interface} --no-source-dest-check`.",
            vpc.region()
        ),
    ))
}

struct RemoteNetworks {
    /// The whole list that EKS must have. It allows no overlap.
    required: Vec<IpNet>,
    /// The subnets that its list lacks now.
    missing: Vec<IpNet>,
}

impl RemoteNetworks {
    fn covering(mut current: Vec<IpNet>, subnets: &[Subnet]) -> Self {
        let cidrs = subnets.iter().map(|subnet| IpNet::V4(subnet.cidr));
        let missing: Vec<_> =
            cidrs.filter(|cidr| !current.iter().any(|network| network.contains(cidr))).collect();
        current.retain(|network| !missing.iter().any(|cidr| cidr.contains(network)));
        current.extend(&missing);
        Self { required: current, missing }
    }
}

/// The two lists are the cluster's remote node networks and its remote pod networks.
pub fn remote_networks(
    cluster: &EksCluster,
    [nodes, pods]: [Vec<IpNet>; 2],
    config: &HubConfig,
) -> Result<String> {
    let nodes = RemoteNetworks::covering(nodes, &config.node_subnets);
    let pods = RemoteNetworks::covering(pods, &config.pod_subnets);
    let missing: Vec<_> = nodes.missing.iter().chain(&pods.missing).map(IpNet::to_string).collect();
    if missing.is_empty() {
        return Ok("the hub's subnets lie in the cluster's remote networks".into());
    }
    let mut wanted = json!({"remoteNodeNetworks": [{"cidrs": nodes.required}]});
    if !pods.required.is_empty() {
        wanted["remotePodNetworks"] = json!([{"cidrs": pods.required}]);
    }
    let EksCluster { name, region } = cluster;
    Err(Problem::new(
        "the control plane cannot reach all nodes and pods",
        format!("the cluster's remote networks lack {}", missing.join(", ")),
        format!(
            "Run `aws eks update-cluster-config --region {region} --name {name} --remote-network-config '{wanted}'`."
        ),
    ))
}
