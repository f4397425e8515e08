//! What splitting and merging share: the headers of a TCP or UDP packet, and its checksum.

use mesh::packet::{self, TCP, UDP};

/// An IPv4 and a TCP header, each with all the options that fit.
pub const MAX_HEADERS: usize = 120;
/// In a virtio header's flags: the checksum field holds only the sum of the pseudo-header.
pub const NEEDS_CHECKSUM: u8 = 1;
/// In the same flags: the kernel or the network card has verified the checksum.
pub const CHECKSUM_IS_VALID: u8 = 2;

/// Offsets in a TCP header.
pub const SEQUENCE: usize = 4;
pub const FLAGS: usize = 13;
/// TCP's flags.
pub const FIN: u8 = 0x01;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const ECE: u8 = 0x40;
pub const CWR: u8 = 0x80;
/// The offset in a UDP header.
pub const UDP_LENGTH: usize = 4;

/// Where the parts of a TCP or UDP packet begin.
#[derive(Clone, Copy)]
pub struct Layout {
    pub protocol: u8,
    pub transport: usize,
    pub payload: usize,
}

impl Layout {
    /// `None` for a fragment, and for any other protocol.
    pub fn of(packet: &[u8]) -> Option<Self> {
        let transport = packet::header_length(packet)?;
        let protocol = packet[9];
        let length = match protocol {
            TCP => usize::from(packet.get(transport + 12)? >> 4).max(5) * 4,
            UDP => 8,
            _ => return None,
        };
        let payload = transport + length;
        let is_whole = payload <= packet.len() && !packet::is_fragment(packet);
        is_whole.then_some(Self { protocol, transport, payload })
    }

    pub fn checksum_at(self) -> usize {
        self.transport + if self.protocol == TCP { 16 } else { 6 }
    }

    pub fn sequence(self, packet: &[u8]) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|at| packet[self.transport + SEQUENCE + at]))
    }

    /// A UDP packet may go without.
    pub fn has_checksum(self, packet: &[u8]) -> bool {
        self.protocol == TCP || packet::word(packet, self.checksum_at()) != 0
    }

    pub fn pseudo_header_sum(self, packet: &[u8]) -> u16 {
        let length = (packet.len() - self.transport) as u64;
        tun_rs::checksum(&packet[12..20], u64::from(self.protocol) + length)
    }
}

/// Completes the checksum at `at`, which covers all from `start` and holds the pseudo-header's sum.
pub fn finish_checksum(packet: &mut [u8], start: usize, at: usize) {
    let sum = !tun_rs::checksum(&packet[start..], 0);
    // To UDP, zero would mean that there is none.
    packet::set_word(packet, at, if sum == 0 { 0xffff } else { sum });
}

pub fn has_wrong_checksum(packet: &[u8]) -> bool {
    Layout::of(packet).is_some_and(|layout| {
        let pseudo_header = layout.pseudo_header_sum(packet).into();
        layout.has_checksum(packet)
            && tun_rs::checksum(&packet[layout.transport..], pseudo_header) != 0xffff
    })
}
