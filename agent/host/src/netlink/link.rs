//! Network interfaces.

use std::io;

use model::Result;
use nix::errno::Errno;
use nix::libc::{IFLA_IFNAME, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU, IFLA_STATS64};
use rtnetlink::packet_route::RouteNetlinkMessage::{DelLink, GetLink, NewLink, SetLink};
use rtnetlink::packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkFlags, LinkMessage,
};
use rtnetlink::{LinkBridge, LinkMessageBuilder, LinkUnspec};

use super::transport::{self, Body};

/// The size of `struct ifinfomsg`.
const HEADER: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver's name for it, such as `veth`. A physical one has none.
    pub kind: Option<String>,
    pub is_up: bool,
    pub mtu: u32,
    /// The index of the bridge that it is a port of.
    pub controller: Option<u32>,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

fn read(body: &Body) -> io::Result<Option<Link>> {
    let message: LinkMessage = body.decode_only(HEADER, &[IFLA_MASTER, IFLA_MTU, IFLA_STATS64])?;
    // A name is any bytes, and the library refuses those that are not UTF-8.
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
    let info = body.attribute(HEADER, IFLA_LINKINFO).unwrap_or_default();
    let mut link = Link {
        index: message.header.index,
        name: text(body.attribute(HEADER, IFLA_IFNAME).unwrap_or_default()),
        kind: transport::attribute(info, IFLA_INFO_KIND).map(text),
        is_up: message.header.flags.contains(LinkFlags::Up),
        ..Link::default()
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::Controller(index) => link.controller = Some(index),
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Stats64(counters) => {
                link.received_bytes = counters.rx_bytes;
                link.sent_bytes = counters.tx_bytes;
            }
            _ => {}
        }
    }
    Ok(Some(link))
}

pub fn list() -> Result<Vec<Link>> {
    transport::list("network interfaces", GetLink(LinkMessage::default()), read)
}

pub fn find(name: &str) -> Result<Option<Link>> {
    Ok(list()?.into_iter().find(|link| link.name == name))
}

pub fn bring_up(link: &Link, mtu: u16) -> Result<()> {
    let message = LinkUnspec::new_with_index(link.index).mtu(mtu.into()).up().build();
    transport::change(&format!("bring {} up", link.name), SetLink(message), 0, &[])
}

/// Keeps the kernel from giving the interface an IPv6 link-local address as it comes up.
pub fn disable_ipv6_link_local(link: &Link) -> Result<()> {
    let mode = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let message = LinkUnspec::new_with_index(link.index)
        .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![mode]))
        .build();
    transport::change(&format!("turn IPv6 off on {}", link.name), SetLink(message), 0, &[])
}

/// Has the bridge's IPv4 frames pass through netfilter's IP hooks, whatever the sysctl for all bridges says.
pub fn filter_bridged_ipv4(bridge: &str) -> Result<()> {
    let message = LinkMessageBuilder::<LinkBridge>::new(bridge).nf_call_iptables(true).build();
    transport::change(&format!("filter the traffic on {bridge}"), NewLink(message), 0, &[])
}

pub fn delete(link: &Link) -> Result<()> {
    let message = LinkUnspec::new_with_index(link.index).build();
    let what = format!("delete the interface {}", link.name);
    transport::change(&what, DelLink(message), 0, &[Errno::ENODEV])
}
