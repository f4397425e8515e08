//! The packets that a rule has logged to an NFLOG group.

use std::io;

use model::{Problem, Result};
use netlink_packet_netfilter::nflog::{ConfigCmd, ConfigFlags, ConfigMode, ConfigNla, ULogMessage};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc::{NFULA_PAYLOAD, NFULA_SEQ};
use rtnetlink::packet_core::NLM_F_ACK;

use super::nftables::HEADER;
use super::subscription::Subscription;
use super::transport;

/// The longest IPv4 header, and two ports.
const COPIED_BYTES: u32 = 64;

pub struct PacketLog {
    subscription: Subscription,
    group: u16,
}

pub struct LoggedPacket {
    /// It counts from 0, and includes the packets that were not read in time.
    pub sequence: u32,
    /// From the IP header on.
    pub start: Vec<u8>,
}

fn failure(group: u16, error: &io::Error) -> Problem {
    transport::failure(format!("cannot read the NFLOG group {group}"), error)
}

impl PacketLog {
    /// A group has one reader at a time.
    pub fn subscribe(group: u16) -> Result<Self> {
        let settings = vec![
            ConfigCmd::Bind.into(),
            ConfigFlags::SEQ.into(),
            ConfigMode::new_packet(COPIED_BYTES).into(),
            ConfigNla::QThresh(1),
        ];
        let request = NetfilterMessage::new(
            NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, group),
            ULogMessage::Config(settings),
        );
        let subscription = Subscription::new(|socket| {
            transport::exchange_on(socket, request, NLM_F_ACK).map(drop)
        });
        Ok(Self { subscription: subscription.map_err(|error| failure(group, &error))?, group })
    }

    /// Waits until something has been logged.
    pub async fn next_batch(&self) -> Result<Vec<LoggedPacket>> {
        let taken = self.subscription.arrival().await.and_then(|()| self.subscription.take());
        let messages = taken.map_err(|error| failure(self.group, &error))?.messages;
        let packets = messages.iter().filter_map(|(_, body)| {
            let sequence = body.attribute(HEADER, NFULA_SEQ as u16)?.try_into().ok()?;
            let start = body.attribute(HEADER, NFULA_PAYLOAD as u16)?.to_vec();
            Some(LoggedPacket { sequence: u32::from_be_bytes(sequence), start })
        });
        Ok(packets.collect())
    }
}
