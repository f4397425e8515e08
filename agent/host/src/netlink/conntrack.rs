//! The kernel's table of tracked connections.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use model::Result;
use model::self_test::Trace;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoTuple, Status, Tuple,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use rtnetlink::packet_core::{NLM_F_ACK, NlasIterator, Parseable};
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::nftables::HEADER;
use super::transport::{self, Body};

const CTA_ZONE: u16 = 18;

fn request(message: ConntrackMessage) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0), message)
}

fn entries() -> io::Result<Vec<Body>> {
    transport::dump(NETLINK_NETFILTER, request(ConntrackMessage::Get(Vec::new())))
}

/// What has become of a connection that was begun a moment ago.
pub fn trace(from: SocketAddrV4, to: SocketAddrV4) -> io::Result<Trace> {
    let of_entry = |entry: &Body| {
        let mut original = None;
        let mut reply = None;
        let mut is_answered = false;
        for attribute in NlasIterator::new(entry.0.get(HEADER..)?).map_while(Result::ok) {
            match ConntrackAttribute::parse(&attribute) {
                Ok(ConntrackAttribute::CtaTupleOrig(tuple)) => original = Some(ends(&tuple)),
                Ok(ConntrackAttribute::CtaTupleReply(tuple)) => reply = Some(ends(&tuple)),
                Ok(ConntrackAttribute::CtaStatus(status)) => {
                    is_answered = status.contains(Status::SeenReply);
                }
                _ => {}
            }
        }
        let [server, client] = reply?;
        let is_masqueraded = client.ip() != from.ip();
        (original? == [from, to]).then_some(Trace::Sent {
            to: *server.ip(),
            is_masqueraded,
            is_answered,
        })
    };
    Ok(entries()?.iter().find_map(of_entry).unwrap_or(Trace::Unrecorded))
}

/// The source and the destination.
fn ends(tuple: &[Tuple]) -> [SocketAddrV4; 2] {
    let [mut source, mut destination] = [SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0); 2];
    for part in tuple {
        match part {
            Tuple::Ip(addresses) => addresses.iter().for_each(|address| match address {
                IPTuple::SourceAddress(IpAddr::V4(address)) => source.set_ip(*address),
                IPTuple::DestinationAddress(IpAddr::V4(address)) => destination.set_ip(*address),
                _ => {}
            }),
            Tuple::Proto(ports) => ports.iter().for_each(|port| match port {
                ProtoTuple::SourcePort(port) => source.set_port(*port),
                ProtoTuple::DestinationPort(port) => destination.set_port(*port),
                _ => {}
            }),
            _ => {}
        }
    }
    [source, destination]
}

/// Forgets every connection from or to the address, also those that NAT has led there.
pub fn forget(address: Ipv4Addr) -> Result<()> {
    let forget_all = || {
        for key in entries()?.iter().filter_map(|entry| key_if_it_has(entry, address.into())) {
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
