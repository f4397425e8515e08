//! EC2's route tables, and the interfaces that their routes lead to.

use ipnet::Ipv4Net;
use model::Problem;
use net::Http;

use crate::query::{Query, Xml, items, text};
use crate::signing::Scope;
use crate::{Credentials, Error};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RouteTable {
    pub id: String,
    /// The ID of the account that may change it.
    pub owner: Option<String>,
    /// Those for an IPv4 CIDR.
    pub routes: Vec<VpcRoute>,
    /// The prefix lists that it routes, but for those of AWS's own services.
    pub prefix_lists: Vec<String>,
    /// Those that are associated with it by name.
    pub subnets: Vec<String>,
    pub is_main: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VpcRoute {
    pub destination: Ipv4Net,
    /// The ID of what it leads to.
    pub target: String,
    /// It was learnt from a VPN, cannot be changed, and yields to a static one.
    pub propagated: bool,
    /// Its target is gone, or is an interface with no running instance.
    pub is_blackhole: bool,
}

/// The table that a subnet is associated with, or else the main one. `tables` are all of its VPC's.
pub fn table_of<'a>(subnet: &str, tables: &'a [RouteTable]) -> Option<&'a RouteTable> {
    let associated = tables.iter().find(|table| table.subnets.iter().any(|id| id == subnet));
    associated.or_else(|| tables.iter().find(|table| table.is_main))
}

/// Each once, in the order of `tables`.
pub fn tables_of<'a>(subnets: &[String], tables: &'a [RouteTable]) -> Vec<&'a RouteTable> {
    let used = Vec::from_iter(subnets.iter().filter_map(|subnet| table_of(subnet, tables)));
    tables.iter().filter(|table| used.contains(table)).collect()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Create,
    Replace,
}

pub struct Ec2<'a> {
    pub http: &'a Http,
    pub region: &'a str,
    pub credentials: &'a Credentials,
}

fn route(item: Xml<'_, '_>) -> Option<VpcRoute> {
    let other = || {
        let mut fields = item.children().map(|child| (child.tag_name().name(), child.text()));
        fields.find(|(name, _)| name.ends_with("Id") || name.ends_with("Arn"))?.1
    };
    let target = text(item, "networkInterfaceId").or_else(other).unwrap_or("something else");
    Some(VpcRoute {
        destination: text(item, "destinationCidrBlock")?.parse().ok()?,
        target: target.to_owned(),
        propagated: matches!(
            text(item, "origin"),
            Some("EnableVgwRoutePropagation" | "Advertisement")
        ),
        is_blackhole: text(item, "state") == Some("blackhole"),
    })
}

fn table(item: Xml<'_, '_>) -> Option<RouteTable> {
    let associations = || items(item, "associationSet");
    let is_service = |route: &Xml<'_, '_>| {
        text(*route, "gatewayId").is_some_and(|target| target.starts_with("vpce-"))
    };
    let listed = items(item, "routeSet").filter(|route| !is_service(route));
    Some(RouteTable {
        id: text(item, "routeTableId")?.to_owned(),
        owner: text(item, "ownerId").map(str::to_owned),
        routes: items(item, "routeSet").filter_map(route).collect(),
        prefix_lists: listed
            .filter_map(|route| Some(text(route, "destinationPrefixListId")?.to_owned()))
            .collect(),
        subnets: associations().filter_map(|one| Some(text(one, "subnetId")?.to_owned())).collect(),
        is_main: associations().any(|one| text(one, "main") == Some("true")),
    })
}

pub(crate) fn tables(reply: Xml<'_, '_>) -> Option<Vec<RouteTable>> {
    items(reply, "routeTableSet").map(table).collect()
}

impl Ec2<'_> {
    pub(crate) fn query(&self) -> Result<Query<'_>, Problem> {
        Ok(Query {
            http: self.http,
            credentials: self.credentials,
            host: crate::endpoint::host("ec2", self.region)?,
            scope: Scope { service: "ec2", region: self.region },
            version: "2016-11-15",
        })
    }

    /// Succeeds if there is no such route.
    pub async fn delete_route(&self, table: &str, destination: Ipv4Net) -> Result<(), Error> {
        let parameters =
            [("RouteTableId", table), ("DestinationCidrBlock", &destination.to_string())];
        match self.query()?.call("ec2:DeleteRoute", &parameters, |_| Some(())).await {
            Err(Error::Refused(refusal)) if refusal.code == "InvalidRoute.NotFound" => Ok(()),
            result => result,
        }
    }

    /// A dry run succeeds if the role may make the call.
    pub async fn write_route(
        &self,
        write: Write,
        (table, destination): (&str, Ipv4Net),
        interface: &str,
        dry_run: bool,
    ) -> Result<(), Error> {
        let action = match write {
            Write::Create => "ec2:CreateRoute",
            Write::Replace => "ec2:ReplaceRoute",
        };
        let parameters = [
            ("RouteTableId", table),
            ("DestinationCidrBlock", &destination.to_string()),
            ("NetworkInterfaceId", interface),
            ("DryRun", &dry_run.to_string()),
        ];
        match self.query()?.call(action, &parameters, |_| Some(())).await {
            Err(Error::Refused(refusal)) if refusal.code == "DryRunOperation" => Ok(()),
            result => result,
        }
    }

    pub async fn checks_source_and_destination(&self, interface: &str) -> Result<bool, Error> {
        let read = |reply: Xml<'_, '_>| {
            text(items(reply, "networkInterfaceSet").next()?, "sourceDestCheck")?.parse().ok()
        };
        self.query()?
            .call("ec2:DescribeNetworkInterfaces", &[("NetworkInterfaceId.1", interface)], read)
            .await
    }
}

#[cfg(test)]
mod tests {
    use roxmltree::Document;

    use super::*;

    #[test]
    fn a_tables_ipv4_routes_are_read() {
        let xml = r#"<R xmlns="urn:ec2"><routeTableSet><item>
            <associationSet><item><routeTableId>rtb-inner</routeTableId><main>true</main></item>
                <item><subnetId>subnet-1</subnetId><main>false</main></item></associationSet>
            <routeTableId>rtb-1</routeTableId><ownerId>111122223333</ownerId><routeSet>
            <item><destinationCidrBlock>10.1.0.0/16</destinationCidrBlock><instanceId>i-1</instanceId>
                <networkInterfaceId>eni-1</networkInterfaceId><state>blackhole</state></item>
            <item><destinationCidrBlock>0.0.0.0/0</destinationCidrBlock><natGatewayId>nat-1</natGatewayId></item>
            <item><destinationCidrBlock>10.2.0.0/16</destinationCidrBlock><gatewayId>vgw-1</gatewayId>
                <origin>EnableVgwRoutePropagation</origin></item>
            <item><destinationCidrBlock>10.3.0.0/16</destinationCidrBlock>
                <networkInterfaceId>eni-2</networkInterfaceId><origin>Advertisement</origin></item>
            <item><destinationPrefixListId>pl-1</destinationPrefixListId><gatewayId>vpce-1</gatewayId></item>
            <item><destinationPrefixListId>pl-2</destinationPrefixListId><transitGatewayId>tgw-1</transitGatewayId></item>
            </routeSet></item></routeTableSet></R>"#;
        let route = |(to, via): (&str, &str)| VpcRoute {
            destination: to.parse().unwrap(),
            target: via.into(),
            propagated: matches!(via, "vgw-1" | "eni-2"),
            is_blackhole: via == "eni-1",
        };
        let routes = [
            ("10.1.0.0/16", "eni-1"),
            ("0.0.0.0/0", "nat-1"),
            ("10.2.0.0/16", "vgw-1"),
            ("10.3.0.0/16", "eni-2"),
        ]
        .map(route)
        .into();
        assert_eq!(
            tables(Document::parse(xml).unwrap().root_element()),
            Some(vec![RouteTable {
                id: "rtb-1".into(),
                owner: Some("111122223333".into()),
                routes,
                prefix_lists: vec!["pl-2".into()],
                subnets: vec!["subnet-1".into()],
                is_main: true
            }])
        );
    }

    #[test]
    fn a_subnet_with_no_association_follows_the_main_table() {
        let table = |id: &str, subnets: &[&str]| RouteTable {
            id: id.into(),
            subnets: subnets.iter().map(|&subnet| subnet.into()).collect(),
            is_main: id == "main",
            ..RouteTable::default()
        };
        let all = [table("main", &[]), table("own", &["a", "b"]), table("unused", &[])];
        assert_eq!(tables_of(&["a".into(), "b".into()], &all), [&all[1]]);
        assert_eq!(tables_of(&["c".into(), "a".into()], &all), [&all[0], &all[1]]);
    }
}
