//! The addresses of network interfaces.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use model::Result;
use nix::errno::Errno;
use nix::libc::{IFA_ADDRESS, IFA_LABEL, IFA_LOCAL};
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage::{DelAddress, GetAddress, NewAddress};
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeader, AddressMessage};

use super::transport::{self, Body};

/// The size of `struct ifaddrmsg`.
const HEADER: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    /// The index of its interface.
    pub link: u32,
    /// The address, with the prefix length of its network.
    pub cidr: IpNet,
    /// It has a label such as `eth0:vip`, as a floating address usually does.
    pub is_alias: bool,
}

impl Address {
    pub fn new(link: u32, cidr: IpNet) -> Self {
        Self { link, cidr, is_alias: false }
    }
}

fn read(body: &Body) -> io::Result<Option<Address>> {
    let AddressMessage { header, .. } = body.decode_only(HEADER, &[])?;
    if !matches!(header.family, AddressFamily::Inet | AddressFamily::Inet6) {
        return Ok(None);
    }
    let message: AddressMessage = body.decode_only(HEADER, &[IFA_ADDRESS, IFA_LABEL, IFA_LOCAL])?;
    let mut own = None;
    let mut is_alias = false;
    for attribute in message.attributes {
        match attribute {
            AddressAttribute::Local(address) => own = Some(address),
            // Beside a local address, this one is the far end of a point-to-point link.
            AddressAttribute::Address(address) => own = own.or(Some(address)),
            AddressAttribute::Label(label) => is_alias = label.contains(':'),
            _ => {}
        }
    }
    let Some(own) = own else { return Ok(None) };
    let cidr = IpNet::new(own, header.prefix_len).map_err(transport::invalid)?;
    Ok(Some(Address { link: header.index, cidr, is_alias }))
}

fn message(address: Address) -> AddressMessage {
    let ip = address.cidr.addr();
    let mut message = AddressMessage::default();
    message.header = AddressHeader {
        family: match ip {
            IpAddr::V4(_) => AddressFamily::Inet,
            IpAddr::V6(_) => AddressFamily::Inet6,
        },
        prefix_len: address.cidr.prefix_len(),
        index: address.link,
        ..AddressHeader::default()
    };
    message.attributes.push(AddressAttribute::Local(ip));
    message
}

pub fn list() -> Result<Vec<Address>> {
    transport::list("addresses", GetAddress(AddressMessage::default()), read)
}

pub fn replace(address: Address) -> Result<()> {
    let what = format!("add the address {}", address.cidr);
    transport::change(&what, NewAddress(message(address)), NLM_F_CREATE | NLM_F_REPLACE, &[])
}

pub fn delete(address: Address) -> Result<()> {
    let what = format!("delete the address {}", address.cidr);
    transport::change(&what, DelAddress(message(address)), 0, &[Errno::EADDRNOTAVAIL])
}
