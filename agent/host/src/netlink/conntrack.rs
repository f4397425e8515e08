//! The kernel's table of tracked connections.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use model::Result;
use netlink_packet_netfilter::conntrack::{ConntrackAttribute, ConntrackMessage, IPTuple, Tuple};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use rtnetlink::packet_core::{NLM_F_ACK, NlasIterator, Parseable};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::nftables::HEADER;
use super::transport::{self, Body};

const CTA_ZONE: u16 = 18;

fn request(message: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0), message)
}

/// Forgets every connection from or to the address, also those that NAT has led there.
pub fn forget(address: Ipv4Addr) -> Result<()> {
    let forget_all = || {
        let entries =
            transport::dump(NETLINK_NETFILTER, request(ConntrackMessage::Get(Vec::new())))?;
        for key in entries.iter().filter_map(|entry| key_if_it_has(entry, address.into())) {
            let delete = request(ConntrackMessage::Delete(key));
            match transport::exchange(NETLINK_NETFILTER, delete, NLM_F_ACK) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    };
    forget_all().map_err(|error| {
        transport::failure(format!("cannot forget the connections of {address}"), &error)
    })
}

/// The key always has the original tuple. A deletion without one would flush the whole table.
fn key_if_it_has(entry: &Body, address: IpAddr) -> Option<Vec<ConntrackAttribute>> {
    let mut original = None;
    let mut zone = None;
    let mut has_address = false;
    for attribute in NlasIterator::new(entry.0.get(HEADER..)?).map_while(Result::ok) {
        match ConntrackAttribute::parse(&attribute) {
            Ok(ConntrackAttribute::CtaTupleOrig(tuple)) => {
                has_address |= names(&tuple, address);
                original = Some(ConntrackAttribute::CtaTupleOrig(tuple));
            }
            Ok(ConntrackAttribute::CtaTupleReply(tuple)) => has_address |= names(&tuple, address),
            Ok(other) if attribute.kind() == CTA_ZONE => zone = Some(other),
            _ => {}
        }
    }
    if has_address { Some([original?].into_iter().chain(zone).collect()) } else { None }
}

fn names(tuple: &[Tuple], address: IpAddr) -> bool {
    let ends = [IPTuple::SourceAddress(address), IPTuple::DestinationAddress(address)];
    let has_end = |addresses: &[IPTuple]| addresses.iter().any(|end| ends.contains(end));
    tuple.iter().any(|part| matches!(part, Tuple::Ip(addresses) if has_end(addresses)))
}
