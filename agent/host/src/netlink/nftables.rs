//! The kernel's notifications of changes to nftables.

use std::io;

use model::{Problem, Result};
use netlink_packet_netfilter::nftables::{GenMessage, NfTablesMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc::NFNLGRP_NFTABLES;
use rtnetlink::packet_core::NLM_F_ACK;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::subscription::Subscription;
use super::transport;

/// The size of `struct nfgenmsg`.
pub(super) const HEADER: usize = 4;
/// In a message about a table, a chain, a rule, a set or its elements, this attribute names the table.
const TABLE_ATTRIBUTE: u16 = 1;
const NFTA_GEN_ID: u16 = 1;

fn failure(error: io::Error) -> Problem {
    transport::failure("cannot watch this machine's nftables".into(), &error)
}

/// It grows by one with each transaction, whoever makes it.
pub fn generation() -> Result<u32> {
    let request = NetfilterMessage::new(
        NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0),
        NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }),
    );
    let replies = transport::exchange(NETLINK_NETFILTER, request, NLM_F_ACK).map_err(failure)?;
    let id = replies.iter().find_map(|reply| reply.attribute(HEADER, NFTA_GEN_ID)?.try_into().ok());
    id.map(u32::from_be_bytes).ok_or_else(|| failure(transport::invalid("it names no generation")))
}

pub struct TableMonitor {
    subscription: Subscription,
    table: &'static str,
}

impl TableMonitor {
    /// For the tables of that name, in every family.
    pub fn subscribe(table: &'static str) -> Result<Self> {
        let subscription =
            Subscription::new(|socket| socket.add_membership(NFNLGRP_NFTABLES as u32));
        Ok(Self { subscription: subscription.map_err(failure)?, table })
    }

    /// Returns when any table has changed. Call [`Self::take_change`] next.
    pub async fn activity(&self) -> Result<()> {
        self.subscription.arrival().await.map_err(failure)
    }

    /// Whether ours may have changed since the last call.
    pub fn take_change(&self) -> Result<bool> {
        let notifications = self.subscription.take().map_err(failure)?;
        let mut tables = notifications
            .messages
            .iter()
            .filter_map(|body| body.attribute(HEADER, TABLE_ATTRIBUTE));
        let is_ours = |name: &[u8]| name.strip_suffix(b"\0") == Some(self.table.as_bytes());
        Ok(notifications.some_are_lost || tables.any(is_ours))
    }
}
