//! The kernel's notifications of changes to nftables.

use std::io;

use model::{Problem, Result};
use netlink_packet_netfilter::nftables::{GenMessage, NfTablesMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc::{NFNL_SUBSYS_NFTABLES, NFNLGRP_NFTABLES, NFT_MSG_NEWGEN};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::RcvBufForce;
use rtnetlink::packet_core::NLM_F_ACK;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::subscription::{Notifications, Subscription};
use super::transport::{self, Body};

/// The size of `struct nfgenmsg`.
pub(super) const HEADER: usize = 4;
/// In a message about a table, a chain, a rule, a set or its elements, this attribute names the table.
const TABLE_ATTRIBUTE: u16 = 1;
const NFTA_GEN_ID: u16 = 1;
const END_OF_TRANSACTION: u16 = (NFNL_SUBSYS_NFTABLES << 8 | NFT_MSG_NEWGEN) as u16;
/// kube-proxy rewrites thousands of rules in one transaction.
const BUFFER_BYTES: usize = 8 << 20;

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
        let subscription = Subscription::new(|socket| {
            // Without the privilege for it, more notifications are lost, and that is all.
            let _ = setsockopt(socket, RcvBufForce, &BUFFER_BYTES);
            socket.add_membership(NFNLGRP_NFTABLES as u32)
        });
        Ok(Self { subscription: subscription.map_err(failure)?, table })
    }

    /// Returns when any table has changed. Call [`Self::take_changes`] next.
    pub async fn activity(&self) -> Result<()> {
        self.subscription.arrival().await.map_err(failure)
    }

    /// Since the last call.
    pub fn take_changes(&self) -> Result<TableChanges> {
        let Notifications { messages, some_are_lost } =
            self.subscription.take().map_err(failure)?;
        let names_ours = |(_, body): &(u16, Body)| {
            let table = body.attribute(HEADER, TABLE_ATTRIBUTE);
            table.and_then(|name| name.strip_suffix(b"\0")) == Some(self.table.as_bytes())
        };
        let all = messages.split(|(kind, _)| *kind == END_OF_TRANSACTION);
        let transactions = all.filter(|transaction| transaction.iter().any(names_ours)).count();
        Ok(TableChanges { transactions, some_are_lost })
    }
}

pub struct TableChanges {
    /// Those that are known to have changed the watched tables.
    pub transactions: usize,
    pub some_are_lost: bool,
}

impl TableChanges {
    pub fn are_none(&self) -> bool {
        self.transactions == 0 && !self.some_are_lost
    }
}
