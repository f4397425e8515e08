//! The IPv4 packets inside the tunnel: their addresses, flows and ECN, and fitting them to a path.

use std::net::Ipv4Addr;

const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;
const OFFSET: u16 = 0x1fff;

pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The header's length, if this is one whole IPv4 packet.
pub fn header_length(packet: &[u8]) -> Option<usize> {
    let length = usize::from(packet.first()? & 0x0f) * 4;
    let has_header = packet[0] >> 4 == 4 && (20..=packet.len()).contains(&length);
    if has_header && usize::from(word(packet, 2)) == packet.len() { Some(length) } else { None }
}

/// Source and destination.
pub fn addresses(packet: &[u8]) -> Option<(Ipv4Addr, Ipv4Addr)> {
    header_length(packet)?;
    Some(((*packet[12..].first_chunk()?).into(), (*packet[16..].first_chunk()?).into()))
}

pub fn is_fragment(header: &[u8]) -> bool {
    word(header, 6) & (MORE_FRAGMENTS | OFFSET) != 0
}

/// What tells a whole packet's flow from others: its addresses, its protocol and any ports.
pub fn flow(packet: &[u8]) -> (&[u8], u8, &[u8]) {
    let has_ports = matches!(packet[9], TCP | UDP) && !is_fragment(packet);
    let ports = header_length(packet).and_then(|header| packet.get(header..header + 4));
    (&packet[12..20], packet[9], if has_ports { ports.unwrap_or_default() } else { &[] })
}

/// The two bits of Explicit Congestion Notification (RFC 3168).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ecn {
    #[default]
    NotEct = 0,
    Ect1 = 1,
    Ect0 = 2,
    Ce = 3,
}

impl Ecn {
    /// Takes the lowest two.
    pub fn from_bits(bits: u8) -> Self {
        [Self::NotEct, Self::Ect1, Self::Ect0, Self::Ce][usize::from(bits & 3)]
    }

    pub fn of(packet: &[u8]) -> Self {
        Self::from_bits(packet[1])
    }
}

/// Marks a packet as having met congestion, and says whether its sender understands that.
pub fn mark_congestion(packet: &mut [u8]) -> bool {
    let Some(header) = header_length(packet) else { return false };
    if Ecn::of(packet) == Ecn::NotEct {
        return false;
    }
    packet[1] |= Ecn::Ce as u8;
    finish_header(packet, header);
    true
}

/// The Internet checksum. Each part but the last has an even length.
pub fn checksum(parts: &[&[u8]]) -> u16 {
    let words = parts.iter().flat_map(|part| part.chunks(2));
    let mut sum: u32 =
        words.map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0))).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    !(sum as u16)
}

/// Sets the total length and the checksum.
pub fn finish_header(packet: &mut [u8], header: usize) {
    set_word(packet, 2, packet.len() as u16);
    set_word(packet, 10, 0);
    set_word(packet, 10, checksum(&[&packet[..header]]));
}

/// Lowers the segment size that a TCP SYN offers to what fits in `mtu`.
pub fn clamp_mss(packet: &mut [u8], mtu: u16) {
    let Some(header) = header_length(packet) else { return };
    let (ip, tcp) = packet.split_at_mut(header);
    if ip[9] != TCP || tcp.len() < 24 || tcp[13] & 0x02 == 0 || is_fragment(ip) {
        return;
    }
    let end = tcp.len().min(usize::from(tcp[12] >> 4) * 4);
    let mut at = 20;
    while at + 4 <= end {
        match tcp[at..] {
            [0, ..] => return,
            [1, ..] => at += 1,
            [2, 4, ..] if word(tcp, at + 2) > mtu - 40 => {
                set_word(tcp, at + 2, mtu - 40);
                set_word(tcp, 16, 0);
                let sum =
                    checksum(&[&ip[12..20], &[0, TCP], &(tcp.len() as u16).to_be_bytes(), tcp]);
                return set_word(tcp, 16, sum);
            }
            _ => at += usize::from(tcp[at + 1]).max(2),
        }
    }
}

/// Cuts a packet to fit, even one that forbids it: its sender is told with [`fragmentation_needed`], and nothing
/// is lost meanwhile. Such a packet may have no usable ID, so it gets `id`.
pub fn fragments(packet: &[u8], mtu: u16, id: u16) -> Vec<Vec<u8>> {
    let Some(header) = header_length(packet) else { return Vec::new() };
    let flags = word(packet, 6);
    let step = (usize::from(mtu) - header) & !7;
    let pieces = packet[header..].chunks(step);
    let last = pieces.len().saturating_sub(1);
    let fragment = |(number, piece): (usize, &[u8])| {
        let mut fragment = [&packet[..header], piece].concat();
        let more = if number == last { flags & MORE_FRAGMENTS } else { MORE_FRAGMENTS };
        set_word(&mut fragment, 6, more | ((flags & OFFSET) + (number * step / 8) as u16) & OFFSET);
        if flags & DONT_FRAGMENT != 0 {
            set_word(&mut fragment, 4, id);
        }
        finish_header(&mut fragment, header);
        fragment
    };
    pieces.enumerate().map(fragment).collect()
}

/// ICMP's "fragmentation needed" for the sender, if the packet asked for it.
pub fn fragmentation_needed(packet: &[u8], mtu: u16) -> Option<Vec<u8>> {
    let header = header_length(packet)?;
    if word(packet, 6) & DONT_FRAGMENT == 0 {
        return None;
    }
    let [high, low] = mtu.to_be_bytes();
    let mut reply = [
        &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, ICMP, 0, 0][..],
        &packet[16..20],
        &packet[12..16],
        &[3, 4, 0, 0, 0, 0, high, low],
        &packet[..packet.len().min(header + 64)],
    ]
    .concat();
    let sum = checksum(&[&reply[20..]]);
    set_word(&mut reply, 22, sum);
    finish_header(&mut reply, 20);
    Some(reply)
}
