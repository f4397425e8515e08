//! The VPC's routes to the overlay. One is the hubs' own if its target is an interface that a hub has
//! recorded, or if it is a black hole for exactly one of their subnets. No other is ever touched.

use std::collections::BTreeSet;

use aws::ec2::{self, RouteTable, Write};
use futures::future::join_all;
use ipnet::Ipv4Net;
use model::config::HubConfig;
use model::{Problem, Result};

/// What a gateway needs of its VPC.
pub trait Vpc {
    fn region(&self) -> &str;

    /// The ID of this replica's network interface.
    fn interface(&self) -> impl Future<Output = Result<&str>>;

    /// While that check is on, EC2 drops what the interface forwards.
    fn has_source_destination_check(&self) -> impl Future<Output = Result<bool>>;

    /// Those that exist.
    fn route_tables(&self, ids: &[String]) -> impl Future<Output = Result<Vec<RouteTable>>>;

    /// Points a route at this replica's interface.
    fn write_route(
        &self,
        write: Write,
        route: &OverlayRoute,
        dry_run: bool,
    ) -> impl Future<Output = Result<()>>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum RouteState {
    Here,
    Missing,
    AtAnotherHub,
    /// What it led to is gone, as the hubs of an earlier cluster are.
    Blackhole,
    Foreign(ec2::VpcRoute),
}

#[derive(Debug)]
pub struct OverlayRoute {
    pub table: String,
    pub cidr: Ipv4Net,
    pub state: RouteState,
}

pub struct VpcRoutes<V> {
    pub vpc: V,
    pub table_ids: Vec<String>,
    cidrs: Vec<Ipv4Net>,
}

impl<V: Vpc> VpcRoutes<V> {
    pub fn new(vpc: V, config: &HubConfig) -> Self {
        Self { vpc, table_ids: config.route_tables.clone(), cidrs: config.cidrs() }
    }

    /// The route for each overlay CIDR in each table, and any narrower route, which would beat it.
    pub async fn observe(&self, hub_interfaces: &BTreeSet<String>) -> Result<Vec<OverlayRoute>> {
        let own = self.vpc.interface().await?;
        let state_of = |route: &ec2::VpcRoute| {
            if route.target == own {
                RouteState::Here
            } else if hub_interfaces.contains(&route.target) {
                RouteState::AtAnotherHub
            } else {
                RouteState::Foreign(route.clone())
            }
        };
        let mut observed = Vec::new();
        for table in self.vpc.route_tables(&self.table_ids).await? {
            let mut add =
                |cidr, state| observed.push(OverlayRoute { table: table.id.clone(), cidr, state });
            for &cidr in &self.cidrs {
                let within = table.routes.iter().filter(|route| cidr.contains(&route.destination));
                let (exact, narrower): (Vec<_>, Vec<_>) =
                    within.partition(|route| route.destination == cidr);
                // A static route beats a propagated one.
                let in_force = exact.into_iter().min_by_key(|route| route.propagated);
                let state = match in_force.map_or(RouteState::Missing, state_of) {
                    RouteState::Foreign(route) if route.is_blackhole && !route.propagated => {
                        RouteState::Blackhole
                    }
                    state => state,
                };
                add(cidr, state);
                for route in narrower {
                    add(route.destination, state_of(route));
                }
            }
        }
        Ok(observed)
    }

    /// Points the hubs' routes here. One that fails holds no other up.
    pub async fn point_here(&self, routes: &[OverlayRoute]) -> Result<()> {
        let writes = routes.iter().map(async |route| {
            let write = match route.state {
                RouteState::Missing => Write::Create,
                RouteState::AtAnotherHub | RouteState::Blackhole => Write::Replace,
                RouteState::Here | RouteState::Foreign(_) => return Ok(()),
            };
            self.vpc.write_route(write, route, false).await?;
            tracing::info!("{} now routes {} to this hub", route.table, route.cidr);
            Ok(())
        });
        join_all(writes).await.into_iter().collect()
    }

    /// Fails if a table is gone. The others are maintained all the same.
    pub fn check_all_exist(&self, routes: &[OverlayRoute]) -> Result<()> {
        let found = BTreeSet::from_iter(routes.iter().map(|route| &route.table));
        let gone = Vec::from_iter(self.table_ids.iter().filter(|id| !found.contains(id)).cloned());
        if gone.is_empty() {
            return Ok(());
        }
        Err(Problem::new(
            "cannot find a route table",
            format!("{} has no {}", self.vpc.region(), gone.join(" and no ")),
            "Run `nodegraft setup` again, or correct spec.gateway.routeTableIds; \
             `aws ec2 describe-route-tables` lists them.",
        ))
    }

    /// Fails if any is foreign, with the commands that would replace those.
    pub async fn check_none_foreign(&self, routes: &[OverlayRoute]) -> Result<()> {
        let region = self.vpc.region();
        let own = self.vpc.interface().await?;
        let mut causes = Vec::new();
        let mut commands = Vec::new();
        for OverlayRoute { table, cidr, state } in routes {
            let RouteState::Foreign(foreign) = state else { continue };
            let verb = if foreign.propagated { "create" } else { "replace" };
            causes.push(format!("{table} routes {cidr} to {}", foreign.target));
            commands.push(format!(
                "`aws ec2 {verb}-route --region {region} --route-table-id {table} \
                 --destination-cidr-block {cidr} --network-interface-id {own}`"
            ));
        }
        if causes.is_empty() {
            return Ok(());
        }
        Err(Problem::new(
            "routes that are not a hub's conflict with the overlay's, and stay as they are",
            causes.join(", "),
            format!(
                "Give the hub subnets that nothing uses. Or, if the routes are no longer needed, run {}.",
                commands.join(" and ")
            ),
        ))
    }
}
