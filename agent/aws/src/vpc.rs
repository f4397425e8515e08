//! What EC2 tells of a VPC: its networks, subnets, route tables and security groups.

use ipnet::Ipv4Net;

use crate::Error;
use crate::ec2::{Ec2, RouteTable, tables};
use crate::query::{Xml, child, items, text};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subnet {
    pub id: String,
    pub zone: String,
    pub cidr: Ipv4Net,
}

/// A security group's inbound rule for an IPv4 CIDR.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IngressRule {
    pub group: String,
    /// `tcp`, `udp`, or `-1` for all.
    pub protocol: String,
    /// The first and the last, or -1 twice with all protocols.
    pub ports: (i32, i32),
    pub source: Ipv4Net,
}

const NEXT_PAGE: (&str, &str) = ("NextToken", "nextToken");

fn filter(name: &str, value: &str) -> [(String, String); 2] {
    [("Filter.1.Name".into(), name.into()), ("Filter.1.Value.1".into(), value.into())]
}

fn subnet(item: Xml<'_, '_>) -> Option<Subnet> {
    Some(Subnet {
        id: text(item, "subnetId")?.into(),
        zone: text(item, "availabilityZone")?.into(),
        cidr: text(item, "cidrBlock")?.parse().ok()?,
    })
}

fn ingress_rule(item: Xml<'_, '_>) -> Option<IngressRule> {
    let port = |name| text(item, name).and_then(|port| port.parse().ok()).unwrap_or(-1);
    (text(item, "isEgress")? == "false").then_some(IngressRule {
        group: text(item, "groupId")?.into(),
        protocol: text(item, "ipProtocol")?.into(),
        ports: (port("fromPort"), port("toPort")),
        source: text(item, "cidrIpv4")?.parse().ok()?,
    })
}

impl Ec2<'_> {
    pub async fn vpc_networks(&self, vpc: &str) -> Result<Vec<Ipv4Net>, Error> {
        let is_in_use = |block: &Xml<'_, '_>| {
            let state = child(*block, "cidrBlockState").and_then(|state| text(state, "state"));
            matches!(state, Some("associated" | "associating"))
        };
        let read = |reply: Xml<'_, '_>| {
            let blocks = items(items(reply, "vpcSet").next()?, "cidrBlockAssociationSet");
            blocks.filter(is_in_use).map(|block| text(block, "cidrBlock")?.parse().ok()).collect()
        };
        self.query()?.call("ec2:DescribeVpcs", &[("VpcId.1", vpc)], read).await
    }

    /// Those with IPv4.
    pub async fn subnets(&self, vpc: &str) -> Result<Vec<Subnet>, Error> {
        let read =
            |reply: Xml<'_, '_>| Some(items(reply, "subnetSet").filter_map(subnet).collect());
        self.query()?.list("ec2:DescribeSubnets", &filter("vpc-id", vpc), NEXT_PAGE, read).await
    }

    pub async fn route_tables_of_vpc(&self, vpc: &str) -> Result<Vec<RouteTable>, Error> {
        let of_vpc = filter("vpc-id", vpc);
        self.query()?.list("ec2:DescribeRouteTables", &of_vpc, NEXT_PAGE, tables).await
    }

    /// Its IPv4 entries.
    pub async fn prefix_list(&self, id: &str) -> Result<Vec<Ipv4Net>, Error> {
        let read = |reply: Xml<'_, '_>| {
            let entries = items(reply, "entrySet");
            Some(entries.filter_map(|entry| text(entry, "cidr")?.parse().ok()).collect())
        };
        let named = [("PrefixListId".into(), id.into())];
        self.query()?.list("ec2:GetManagedPrefixListEntries", &named, NEXT_PAGE, read).await
    }

    pub async fn ingress_rules(&self, group: &str) -> Result<Vec<IngressRule>, Error> {
        let read = |reply: Xml<'_, '_>| {
            Some(items(reply, "securityGroupRuleSet").filter_map(ingress_rule).collect())
        };
        let of_group = filter("group-id", group);
        self.query()?.list("ec2:DescribeSecurityGroupRules", &of_group, NEXT_PAGE, read).await
    }
}
