//! The VPC's routes to the overlay. One is the hubs' own if it leads to an interface that a hub has
//! recorded, and no other is ever touched.

use std::collections::BTreeSet;

use aws::ec2::{self, RouteTable, Write};
use futures::future::join_all;
use ipnet::Ipv4Net;
use model::config::HubConfig;
use model::{Problem, Result};

use crate::account::{self, Account};

#[derive(Debug, PartialEq, Eq)]
pub enum State {
    Here,
    Missing,
    AtAnotherHub,
    Foreign(ec2::VpcRoute),
}

#[derive(Debug)]
pub struct Route {
    pub table: String,
    pub range: Ipv4Net,
    pub state: State,
}

/// Each range in each table, and any narrower route, which would beat it.
fn survey(
    tables: &[RouteTable],
    ranges: &[Ipv4Net],
    own: &str,
    hubs: &BTreeSet<String>,
) -> Vec<Route> {
    let state = |found: &ec2::VpcRoute| match &found.target {
        target if target == own => State::Here,
        target if hubs.contains(target) => State::AtAnotherHub,
        _ => State::Foreign(found.clone()),
    };
    let mut all = Vec::new();
    for (table, &range) in
        tables.iter().flat_map(|table| ranges.iter().map(move |range| (table, range)))
    {
        let within = table.routes.iter().filter(|one| range.contains(&one.destination));
        let (exact, narrower): (Vec<_>, Vec<_>) = within.partition(|one| one.destination == range);
        let in_force = exact.into_iter().min_by_key(|one| one.propagated);
        let route = |range, state| Route { table: table.id.clone(), range, state };
        all.push(route(range, in_force.map_or(State::Missing, state)));
        all.extend(narrower.into_iter().map(|one| route(one.destination, state(one))));
    }
    all
}

pub struct Routes<'a> {
    pub account: &'a Account,
    pub config: &'a HubConfig,
}

impl Routes<'_> {
    /// `hubs` are the interfaces of all replicas.
    pub async fn look(&self, hubs: &BTreeSet<String>) -> Result<Vec<Route>> {
        let (credentials, own) =
            (self.account.role.credentials().await?, self.account.interface().await?);
        let tables = self.account.ec2(&credentials).route_tables(&self.config.route_tables).await;
        let tables = tables.map_err(|error| match error {
            aws::Error::Refused(refusal) if refusal.code.starts_with("InvalidRouteTable") => {
                let fix = "Correct spec.gateway.routeTableIds; `aws ec2 describe-route-tables` lists them.";
                Problem::new("cannot find a route table", refusal.detail(), fix)
            }
            error => account::explain(error),
        })?;
        Ok(survey(&tables, &self.config.ranges(), own, hubs))
    }

    pub async fn write(&self, write: Write, route: &Route, dry_run: bool) -> Result<()> {
        let (credentials, own) =
            (self.account.role.credentials().await?, self.account.interface().await?);
        let ec2 = self.account.ec2(&credentials);
        ec2.write_route(write, (&route.table, route.range), own, dry_run)
            .await
            .map_err(account::explain)
    }

    /// Points the hubs' routes here. One that fails holds no other up.
    pub async fn take(&self, routes: &[Route]) -> Result<()> {
        let writes = routes.iter().map(async |route| {
            let write = match route.state {
                State::Missing => Write::Create,
                State::AtAnotherHub => Write::Replace,
                State::Here | State::Foreign(_) => return Ok(()),
            };
            self.write(write, route, false).await?;
            tracing::info!("{} now leads {} here", route.table, route.range);
            Ok(())
        });
        join_all(writes).await.into_iter().collect()
    }

    pub async fn complaint(&self, routes: &[Route]) -> Result<()> {
        let (region, own) = (&self.account.role.cluster.region, self.account.interface().await?);
        let foreign = routes.iter().filter_map(|Route { table, range, state }| {
            let State::Foreign(ec2::VpcRoute { target, propagated, .. }) = state else {
                return None;
            };
            let verb = if *propagated { "create" } else { "replace" };
            let command = format!(
                "`aws ec2 {verb}-route --region {region} --route-table-id {table} \
                 --destination-cidr-block {range} --network-interface-id {own}`"
            );
            Some((format!("{table} leads {range} to {target}"), command))
        });
        let (causes, commands): (Vec<_>, Vec<_>) = foreign.unzip();
        if causes.is_empty() {
            return Ok(());
        }
        Err(Problem::new(
            "routes that are not a hub's are in the way, and stay as they are",
            causes.join(", "),
            format!(
                "Give the hub subnets that nothing uses. Or, if the routes are no longer needed, run {}.",
                commands.join(" and ")
            ),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_route_to_a_hub_is_ours() {
        let route = |(to, via): (&str, &str)| ec2::VpcRoute {
            destination: to.parse().unwrap(),
            target: via.into(),
            propagated: via == "vgw",
        };
        let (firewall, vpn, narrow) =
            (("10.3.0.0/16", "eni-firewall"), ("10.5.0.0/16", "vgw"), ("10.4.1.0/24", "tgw"));
        let ours =
            [("10.1.0.0/16", "vgw"), ("10.1.0.0/16", "eni-own"), ("10.2.0.0/16", "eni-other")];
        let routes = ours
            .into_iter()
            .chain([firewall, vpn, narrow, ("10.0.0.0/8", "tgw")])
            .map(route)
            .collect();
        let ranges =
            [1, 2, 3, 4, 5].map(|number| Ipv4Net::new([10, number, 0, 0].into(), 16).unwrap());
        let found = survey(
            &[RouteTable { id: "rtb".into(), routes }],
            &ranges,
            "eni-own",
            &["eni-other".into()].into(),
        );
        let foreign = |one| State::Foreign(route(one));
        assert_eq!(
            found.into_iter().map(|route| route.state).collect::<Vec<_>>(),
            [
                State::Here,
                State::AtAnotherHub,
                foreign(firewall),
                State::Missing,
                foreign(narrow),
                foreign(vpn)
            ]
        );
    }
}
