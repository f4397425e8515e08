//! Counts the packets that are kept from the host's own services and from a cloud's metadata.

use std::cell::RefCell;
use std::net::IpAddr;

use host::netlink::address;
use jiff::Timestamp;
use netpol::nftables::{METADATA_ADDRESSES, REFUSALS_GROUP};

use crate::control::{RefusedFlow, RefusedTarget};
use crate::packet_log::{self, Headers, RecentFlows};

#[derive(Default)]
pub struct Refusals {
    pub packets: u64,
    pub flows: RecentFlows<RefusedFlow>,
}

pub async fn count(refusals: &RefCell<Refusals>) -> ! {
    packet_log::follow(REFUSALS_GROUP, |packets, batch| {
        let own = address::list().unwrap_or_default();
        let mut refusals = refusals.borrow_mut();
        refusals.packets += packets;
        for Headers { source, destination, protocol, port } in batch {
            let target = if own.iter().any(|own| own.cidr.addr() == IpAddr::V4(destination)) {
                RefusedTarget::Host
            } else if METADATA_ADDRESSES.contains(&destination) {
                RefusedTarget::Metadata(destination)
            } else {
                RefusedTarget::Forwarded(destination)
            };
            refusals.flows.note(RefusedFlow { source, target, protocol, port }, Timestamp::now());
        }
    })
    .await
}
