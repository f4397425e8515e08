//! The checks of the AWS account. With these wrong, a hub still enrols and relays.

use std::collections::BTreeSet;

use aws::ec2::Write;
use cluster::overlay_peers::Records;
use futures::future::try_join_all;
use ipnet::IpNet;
use model::config::HubConfig;
use model::health::Check;
use model::{Problem, Result};

use super::cluster_subnets::{self, VpcLayout, cluster_subnets};
use super::endpoint_access::{self, endpoint_access};
use super::remote_networks::{self, remote_networks};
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
    let (tables, interface, cluster) = tokio::join!(tables, interface, eks_cluster(config, vpc));
    [tables, interface].into_iter().chain(cluster).collect()
}

/// The checks that compare the hub's settings with the cluster's.
async fn eks_cluster(config: &HubConfig, vpc: Option<&Ec2Vpc>) -> [Check; 3] {
    const NAMES: [&str; 3] = [remote_networks::NAME, cluster_subnets::NAME, endpoint_access::NAME];
    let Some(vpc) = vpc else {
        return NAMES.map(|name| Check::skipped(name, "spec.cluster names no EKS cluster"));
    };
    let description = match vpc.role.describe_cluster().await {
        Ok(description) => description,
        Err(problem) => {
            let mut checks =
                NAMES.map(|name| Check::skipped(name, "EKS has not described the cluster"));
            checks[0] = Check::new(NAMES[0], Err(problem));
            return checks;
        }
    };
    let settings = description.resources_vpc_config.clone().unwrap_or_default();
    let layout = VpcLayout::read(vpc, &settings, config).await;

    let networks = layout.iter().flat_map(VpcLayout::networks);
    let mut reserved = Vec::from_iter(networks.map(|cidr| (cidr.into(), "a network of the VPC")));
    let services = description.kubernetes_network_config.as_ref();
    let services = services.and_then(|all| all.service_ipv4_cidr.as_ref()?.parse::<IpNet>().ok());
    reserved.extend(services.map(|cidr| (cidr, "the Service range")));
    let remote =
        remote_networks(&vpc.role.cluster, description.remote_networks(), &reserved, config);
    [
        Check::new(remote_networks::NAME, remote),
        cluster_subnets(layout, &settings.subnet_ids, config),
        endpoint_access(&settings, config),
    ]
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
    routes.check_all_exist(&observed)?;

    let by_table = observed.chunk_by(|first, second| first.table == second.table);
    let dry_runs = by_table.flat_map(|table| {
        [Write::Create, Write::Replace].map(|write| routes.vpc.write_route(write, &table[0], true))
    });
    try_join_all(dry_runs).await?;

    if records.is_none() {
        observed.retain(|route| !may_be_at_another_hub(route));
    }
    routes.check_none_foreign(&observed).await?;
    let is_due =
        |route: &&OverlayRoute| matches!(route.state, RouteState::Missing | RouteState::Blackhole);
    let missing = observed.iter().filter(is_due).count();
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
