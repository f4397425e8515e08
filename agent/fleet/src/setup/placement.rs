//! Where the hubs go in the VPC, and what they route.

use aws::ec2::{table_of, tables_of};
use aws::vpc::Subnet;
use ipnet::Ipv4Net;
use model::{Problem, Result, partition};

use super::flags::given_or;
use super::settings::HubSettings;
use super::survey::{Survey, Vpc};
use crate::access::account_of;

/// IAM allows a role 10,240 characters of inline policy. This much is left for the route tables.
const POLICY_ROOM: usize = 9_500;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gateway {
    pub route_tables: Vec<String>,
    pub networks: Vec<Ipv4Net>,
}

fn is_public(subnet: &Subnet, vpc: &Vpc) -> bool {
    let mut routes = table_of(&subnet.id, &vpc.tables).into_iter().flat_map(|table| &table.routes);
    routes.any(|route| {
        route.destination.prefix_len() == 0
            && route.target.starts_with("igw-")
            && !route.is_blackhole
    })
}

/// Public ones, in two zones if there are two. The cluster's own zones come first, since others may
/// be Local Zones or lack the instance type.
pub fn subnets(survey: &Survey, named: &[String]) -> Result<[String; 2]> {
    let Survey { vpc, cluster, .. } = survey;
    let mut public = Vec::from_iter(vpc.subnets.iter().filter(|subnet| is_public(subnet, vpc)));
    if let Some(other) = named.iter().find(|id| !public.iter().any(|subnet| subnet.id == **id)) {
        return Err(Problem::new(
            format!("cannot put a hub in {other}"),
            format!("it is no subnet of {} with a default route to an internet gateway", vpc.id),
            "Name a public subnet of the cluster's VPC, or leave --subnet out.",
        ));
    }
    match named {
        [] => {}
        [both] => return Ok([both.clone(), both.clone()]),
        [first, second] => return Ok([first.clone(), second.clone()]),
        _ => {
            return Err(Problem::new(
                "cannot use --subnet",
                "there are two hubs",
                "Name one or two.",
            ));
        }
    }
    let has_cluster = |zone: &str| {
        let mut own = vpc.subnets.iter().filter(|one| cluster.network.subnet_ids.contains(&one.id));
        own.any(|subnet| subnet.zone == zone)
    };
    public.sort_by_key(|subnet| (!has_cluster(&subnet.zone), &subnet.zone, &subnet.id));
    let first = public.first().ok_or_else(|| {
        Problem::new(
            format!("the VPC {} has no public subnet for the hubs", vpc.id),
            "no subnet's route table has a default route to an internet gateway",
            "Add one, since nodes dial the hubs from the internet. For sites that have a route to the VPC, \
             use --no-overlay.",
        )
    })?;
    let second = public.iter().find(|subnet| subnet.zone != first.zone).unwrap_or(first);
    Ok([first.id.clone(), second.id.clone()])
}

/// Every network of the VPC and every table that a subnet follows, unless flags have named others.
/// Those must still cover the cluster's subnets, in any of which EKS may put the API server.
pub fn gateway(survey: &Survey, hubs: &HubSettings) -> Result<Gateway> {
    let Survey { vpc, cluster, .. } = survey;
    let all = Vec::from_iter(vpc.subnets.iter().map(|subnet| subnet.id.clone()));
    let used = Vec::from_iter(tables_of(&all, &vpc.tables).iter().map(|table| table.id.clone()));
    let mut route_tables = given_or(&hubs.route_tables, &used);
    let mut networks = given_or(&hubs.gateway_networks, &vpc.networks);
    // EC2 promises no order, and another one would replace the hubs.
    route_tables.sort();
    route_tables.dedup();
    networks.sort();
    networks.dedup();

    let is_known = |id: &&String| vpc.tables.iter().any(|table| table.id == **id);
    if let Some(unknown) = route_tables.iter().find(|id| !is_known(id)) {
        return Err(Problem::new(
            format!("cannot maintain the route table {unknown}"),
            format!("the VPC {} has no such table", vpc.id),
            "Name the tables with --route-table.",
        ));
    }
    check_writable(survey, &route_tables)?;
    let cut_off = |subnet: &Subnet, cause: String, fix: String| {
        let what =
            format!("an API server in the cluster's subnet {} could not reach nodes", subnet.id);
        Err(Problem::new(what, cause, fix))
    };
    for subnet in vpc.subnets.iter().filter(|one| cluster.network.subnet_ids.contains(&one.id)) {
        let table = table_of(&subnet.id, &vpc.tables).map(|table| &table.id);
        if let Some(table) = table.filter(|id| !route_tables.contains(id)) {
            let cause = format!("its route table {table} is left out");
            return cut_off(subnet, cause, format!("Add --route-table {table} to the others."));
        }
        if !networks.iter().any(|network| network.contains(&subnet.cidr)) {
            let fix = format!("Add --gateway-network {} to the others.", subnet.cidr);
            return cut_off(subnet, format!("no gateway network covers {}", subnet.cidr), fix);
        }
    }
    Ok(Gateway { route_tables, networks })
}

/// The hubs' role has to name each table, and is of the cluster's account.
fn check_writable(Survey { vpc, cluster, .. }: &Survey, ids: &[String]) -> Result<()> {
    let account = account_of(&cluster.arn);
    let tables = vpc.tables.iter().filter(|table| ids.contains(&table.id));
    if let Some(owner) = tables.filter_map(|table| table.owner.as_ref()).find(|id| *id != account) {
        return Err(Problem::new(
            format!("hubs could not write the routes of the VPC {}", vpc.id),
            format!(
                "the account {owner} shares it, and only that account may change its route tables"
            ),
            "Have that account run the hubs, which docs/hub.md describes. For sites that have a route to the VPC, \
             use --no-overlay.",
        ));
    }
    let region = &cluster.region;
    let partition = partition::name(region);
    let listed =
        |id| format!(r#""arn:{partition}:ec2:{region}:{account}:route-table/{id}","#).len();
    if ids.iter().map(listed).sum::<usize>() > POLICY_ROOM {
        return Err(Problem::new(
            format!("the hubs cannot maintain {} route tables", ids.len()),
            "IAM allows their role no policy that names so many",
            "Name those whose subnets are to reach the nodes with --route-table.",
        ));
    }
    Ok(())
}
