//! A VPC in EC2: its networks, subnets, route tables and security groups, and what can be launched there.

use ipnet::Ipv4Net;

use crate::Error;
use crate::ec2::{Ec2, RouteTable, tables};
use crate::query::{Xml, child, items, numbered, text};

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
const MAX_FILTER_VALUES: usize = 200;

fn filter(name: &str, values: &[impl AsRef<str>]) -> Vec<(String, String)> {
    [vec![("Filter.1.Name".into(), name.into())], numbered("Filter.1.Value", values)].concat()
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
        self.query()?.list("ec2:DescribeSubnets", &filter("vpc-id", &[vpc]), NEXT_PAGE, read).await
    }

    pub async fn route_tables_of_vpc(&self, vpc: &str) -> Result<Vec<RouteTable>, Error> {
        let of_vpc = filter("vpc-id", &[vpc]);
        self.query()?.list("ec2:DescribeRouteTables", &of_vpc, NEXT_PAGE, tables).await
    }

    /// Those that exist. Asked for by ID, and not by a filter, EC2 would refuse all for one that is gone.
    pub async fn route_tables(&self, ids: &[String]) -> Result<Vec<RouteTable>, Error> {
        let mut found = Vec::new();
        for some in ids.chunks(MAX_FILTER_VALUES) {
            let named = filter("route-table-id", some);
            found.extend(
                self.query()?.list("ec2:DescribeRouteTables", &named, NEXT_PAGE, tables).await?,
            );
        }
        found.retain(|table| ids.contains(&table.id));
        Ok(found)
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

    /// Its architecture as EC2 names it, or `None` if there is no such image.
    pub async fn image_architecture(&self, id: &str) -> Result<Option<String>, Error> {
        let read = |reply: Xml<'_, '_>| {
            let image = items(reply, "imagesSet").next();
            Some(image.and_then(|image| text(image, "architecture")).map(str::to_owned))
        };
        match self.query()?.call("ec2:DescribeImages", &[("ImageId.1", id)], read).await {
            Err(Error::Refused(refusal)) if refusal.code.starts_with("InvalidAMIID") => Ok(None),
            found => found,
        }
    }

    pub async fn zones_offering(&self, instance_type: &str) -> Result<Vec<String>, Error> {
        let read = |reply: Xml<'_, '_>| {
            let offers = items(reply, "instanceTypeOfferingSet");
            offers.map(|offer| Some(text(offer, "location")?.to_owned())).collect()
        };
        let mut parameters = filter("instance-type", &[instance_type]);
        parameters.push(("LocationType".into(), "availability-zone".into()));
        self.query()?.list("ec2:DescribeInstanceTypeOfferings", &parameters, NEXT_PAGE, read).await
    }

    /// Succeeds if there is no such rule.
    pub async fn revoke(&self, rule: &IngressRule) -> Result<(), Error> {
        let parameters = [
            ("GroupId", rule.group.clone()),
            ("IpPermissions.1.IpProtocol", rule.protocol.clone()),
            ("IpPermissions.1.FromPort", rule.ports.0.to_string()),
            ("IpPermissions.1.ToPort", rule.ports.1.to_string()),
            ("IpPermissions.1.IpRanges.1.CidrIp", rule.source.to_string()),
        ];
        match self.query()?.call("ec2:RevokeSecurityGroupIngress", &parameters, |_| Some(())).await
        {
            Err(Error::Refused(refusal)) if refusal.code == "InvalidPermission.NotFound" => Ok(()),
            result => result,
        }
    }

    pub async fn ingress_rules(&self, group: &str) -> Result<Vec<IngressRule>, Error> {
        let read = |reply: Xml<'_, '_>| {
            Some(items(reply, "securityGroupRuleSet").filter_map(ingress_rule).collect())
        };
        let of_group = filter("group-id", &[group]);
        self.query()?.list("ec2:DescribeSecurityGroupRules", &of_group, NEXT_PAGE, read).await
    }
}
