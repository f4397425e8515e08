//! IPv4 routes.

use std::io;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use model::Result;
use nix::errno::Errno;
use nix::libc::{
    RTA_DST, RTA_GATEWAY, RTA_MULTIPATH, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE,
};
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage::{self, DelRoute, GetRoute, NewRoute};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope,
    RouteType,
};

use super::transport::{self, Body};

pub const MAIN_TABLE: u32 = RouteHeader::RT_TABLE_MAIN as u32;
/// The size of `struct rtmsg`.
const HEADER: usize = 12;
const RTA_VIA: u16 = 18;
const ATTRIBUTES: [u16; 8] =
    [RTA_DST, RTA_GATEWAY, RTA_MULTIPATH, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE, RTA_VIA];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub table: u32,
    pub destination: Ipv4Net,
    pub next_hop: NextHop,
    pub source: Option<Ipv4Addr>,
    pub metric: u32,
}

/// Of several next hops, the first. Interfaces are given by index.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextHop {
    OnLink(u32),
    Gateway(u32),
    /// The lookup goes on with the next policy rule.
    Throw,
    /// No interface is named, as in a blackhole route.
    Other,
}

impl Route {
    /// Whether it claims its whole CIDR: as a LAN, or as a blackhole or another block of its owner's.
    pub fn has_no_gateway(&self) -> bool {
        !matches!(self.next_hop, NextHop::Gateway(_))
    }

    /// The index of its interface.
    pub fn link(&self) -> Option<u32> {
        match self.next_hop {
            NextHop::OnLink(link) | NextHop::Gateway(link) => Some(link),
            NextHop::Throw | NextHop::Other => None,
        }
    }
}

fn is_gateway(attribute: &RouteAttribute) -> bool {
    matches!(attribute, RouteAttribute::Gateway(_) | RouteAttribute::Via(_))
}

fn next_hop(link: u32, attributes: &[RouteAttribute]) -> NextHop {
    if attributes.iter().any(is_gateway) { NextHop::Gateway(link) } else { NextHop::OnLink(link) }
}

fn read(body: &Body) -> io::Result<Option<Route>> {
    let RouteMessage { header, attributes, .. } = body.decode_only(HEADER, &ATTRIBUTES)?;
    // A clone is what the kernel has learnt of one destination, such as its path MTU.
    if header.address_family != AddressFamily::Inet || header.flags.contains(RouteFlags::Cloned) {
        return Ok(None);
    }
    let mut route = Route {
        table: header.table.into(),
        destination: Ipv4Net::default(),
        next_hop: if header.kind == RouteType::Throw { NextHop::Throw } else { NextHop::Other },
        source: None,
        metric: 0,
    };
    for attribute in &attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(network)) => {
                route.destination = Ipv4Net::new(*network, header.destination_prefix_length)
                    .map_err(transport::invalid)?;
            }
            RouteAttribute::Oif(link) => route.next_hop = next_hop(*link, &attributes),
            RouteAttribute::MultiPath(hops) => {
                if let Some(first) = hops.first() {
                    route.next_hop = next_hop(first.interface_index, &first.attributes);
                }
            }
            RouteAttribute::PrefSource(RouteAddress::Inet(source)) => route.source = Some(*source),
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::Table(table) => route.table = *table,
            _ => {}
        }
    }
    Ok(Some(route))
}

fn builder(route: &Route) -> RouteMessageBuilder<Ipv4Addr> {
    let mut builder = RouteMessageBuilder::<Ipv4Addr>::new()
        .table_id(route.table)
        .destination_prefix(route.destination.addr(), route.destination.prefix_len())
        .priority(route.metric);
    if let Some(link) = route.link() {
        builder = builder.output_interface(link);
    }
    if let Some(source) = route.source {
        builder = builder.pref_source(source);
    }
    builder
}

fn all_routes() -> RouteNetlinkMessage {
    let mut request = RouteMessage::default();
    request.header.address_family = AddressFamily::Inet;
    GetRoute(request)
}

/// The routes of every table.
pub fn list() -> Result<Vec<Route>> {
    transport::list("routes", all_routes(), read)
}

/// The gateway of the default route that is in use, if it has exactly one.
pub fn default_router() -> Result<Option<Ipv4Addr>> {
    let read_default = |body: &Body| {
        let is_default =
            |route: &Route| route.table == MAIN_TABLE && route.destination.prefix_len() == 0;
        let Some(route) = read(body)?.filter(is_default) else { return Ok(None) };
        let RouteMessage { attributes, .. } = body.decode_only(HEADER, &[RTA_GATEWAY])?;
        let router = attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(router)) => Some(*router),
            _ => None,
        });
        Ok(Some((route.metric, router)))
    };
    let defaults = transport::list("routes", all_routes(), read_default)?;
    Ok(defaults.into_iter().min_by_key(|&(metric, _)| metric).and_then(|(_, router)| router))
}

/// Adds an on-link or a throw route, exactly as `ip route replace` would.
pub fn replace(route: &Route) -> Result<()> {
    let builder = builder(route).protocol(RouteProtocol::Boot);
    let builder = match route.next_hop {
        NextHop::Throw => builder.kind(RouteType::Throw),
        _ => builder.scope(RouteScope::Link),
    };
    let what = format!("add the route to {} in table {}", route.destination, route.table);
    transport::change(&what, NewRoute(builder.build()), NLM_F_CREATE | NLM_F_REPLACE, &[])
}

pub fn delete(route: &Route) -> Result<()> {
    // These three match any value.
    let message = builder(route)
        .protocol(RouteProtocol::Unspec)
        .scope(RouteScope::NoWhere)
        .kind(RouteType::Unspec)
        .build();
    let what = format!("delete the route to {} in table {}", route.destination, route.table);
    transport::change(&what, DelRoute(message), 0, &[Errno::ESRCH])
}
