//! The four EC2 calls of a gateway, in the Query protocol. EC2's SDK is too large for so few.

use std::time::SystemTime;

use ipnet::Ipv4Net;
use net::Http;
use roxmltree::{Document, Node};

use crate::error::check_clock;
use crate::retry::retrying;
use crate::signing::{self, Scope, encode};
use crate::transport::{self, MAX_REPLY, malformed};
use crate::{Credentials, Error, Refusal};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RouteTable {
    pub id: String,
    /// Those for IPv4.
    pub routes: Vec<VpcRoute>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VpcRoute {
    pub destination: Ipv4Net,
    /// The ID of what it leads to.
    pub target: String,
    /// It was learnt from a VPN, cannot be changed, and yields to a static one.
    pub propagated: bool,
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

fn text<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.children().find(|child| child.has_tag_name(name))?.text()
}

fn items<'a, 'b>(node: Node<'a, 'b>, set: &str) -> impl Iterator<Item = Node<'a, 'b>> {
    let set = node.children().find(|child| child.has_tag_name(set));
    set.into_iter().flat_map(|set| set.children()).filter(Node::is_element)
}

fn route(item: Node<'_, '_>) -> Option<VpcRoute> {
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
    })
}

fn tables(reply: Node<'_, '_>) -> Option<Vec<RouteTable>> {
    let table = |item| {
        let routes = items(item, "routeSet").filter_map(route).collect();
        Some(RouteTable { id: text(item, "routeTableId")?.to_owned(), routes })
    };
    items(reply, "routeTableSet").map(table).collect()
}

impl Ec2<'_> {
    async fn call<T>(
        &self,
        action: &'static str,
        parameters: &[(&str, &str)],
        read: impl Fn(Node<'_, '_>) -> Option<T>,
    ) -> Result<T, Error> {
        let own = [("Action", action.trim_start_matches("ec2:")), ("Version", "2016-11-15")];
        let pairs =
            own.iter().chain(parameters).map(|(key, text)| format!("{key}={}", encode(text)));
        let form = pairs.collect::<Vec<_>>().join("&");
        let attempt = || async {
            let request = transport::request(
                http::Method::POST,
                &crate::endpoint::host("ec2", self.region)?,
                "/",
                &[("content-type", "application/x-www-form-urlencoded")],
                form.clone().into(),
            )?;
            let scope = Scope { service: "ec2", region: self.region };
            let signed = signing::with_role(request, scope, self.credentials)?;
            let response = self.http.execute(signed.try_into().map_err(malformed)?).await?;
            let status = response.status();
            let date = response.headers().get("date").cloned();
            let body = net::body(response, MAX_REPLY).await?;
            let document = str::from_utf8(&body).ok().and_then(|xml| Document::parse(xml).ok());
            if status.is_success() {
                let value = document.and_then(|document| read(document.root_element()));
                return value.ok_or_else(|| transport::unreadable(action));
            }
            check_clock(date.as_ref().and_then(|date| date.to_str().ok()), SystemTime::now())?;
            Err(Error::Refused(Refusal::of_xml(action, status.as_u16(), &body)))
        };
        retrying(attempt).await
    }

    /// Tables that are asked for by ID come in one page.
    pub async fn route_tables(&self, ids: &[String]) -> Result<Vec<RouteTable>, Error> {
        let keys: Vec<_> = (1..=ids.len()).map(|number| format!("RouteTableId.{number}")).collect();
        let named: Vec<_> = keys.iter().zip(ids).map(|(key, id)| (&**key, &**id)).collect();
        let whole = |found: &Vec<RouteTable>| found.iter().all(|table| ids.contains(&table.id));
        self.call("ec2:DescribeRouteTables", &named, |reply| tables(reply).filter(whole)).await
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
        match self.call(action, &parameters, |_| Some(())).await {
            Err(Error::Refused(refusal)) if refusal.code == "DryRunOperation" => Ok(()),
            result => result,
        }
    }

    pub async fn checks_source_and_destination(&self, interface: &str) -> Result<bool, Error> {
        let read = |reply: Node<'_, '_>| {
            text(items(reply, "networkInterfaceSet").next()?, "sourceDestCheck")?.parse().ok()
        };
        self.call("ec2:DescribeNetworkInterfaces", &[("NetworkInterfaceId.1", interface)], read)
            .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tables_ipv4_routes_are_read() {
        let xml = r#"<R xmlns="urn:ec2"><routeTableSet><item>
            <associationSet><item><routeTableId>rtb-inner</routeTableId></item></associationSet>
            <routeTableId>rtb-1</routeTableId><routeSet>
            <item><destinationCidrBlock>10.1.0.0/16</destinationCidrBlock><instanceId>i-1</instanceId>
                <networkInterfaceId>eni-1</networkInterfaceId></item>
            <item><destinationCidrBlock>0.0.0.0/0</destinationCidrBlock><natGatewayId>nat-1</natGatewayId></item>
            <item><destinationCidrBlock>10.2.0.0/16</destinationCidrBlock><gatewayId>vgw-1</gatewayId>
                <origin>EnableVgwRoutePropagation</origin></item>
            <item><destinationCidrBlock>10.3.0.0/16</destinationCidrBlock>
                <networkInterfaceId>eni-2</networkInterfaceId><origin>Advertisement</origin></item>
            <item><destinationPrefixListId>pl-1</destinationPrefixListId><gatewayId>vpce-1</gatewayId></item>
            </routeSet></item></routeTableSet></R>"#;
        let route = |(to, via): (&str, &str)| VpcRoute {
            destination: to.parse().unwrap(),
            target: via.into(),
            propagated: matches!(via, "vgw-1" | "eni-2"),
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
            Some(vec![RouteTable { id: "rtb-1".into(), routes }])
        );
    }
}
