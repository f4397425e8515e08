//! Turns one read of the interface into the packets that it stands for (GSO).
//!
//! No payload is copied. Each segment gets its headers in the place just before its payload, where
//! the segment before it has already been used.

use mesh::packet::{self, TCP};
use tun_rs::VirtioNetHdr;

use super::io::HEADROOM;
use super::offload::{
    CHECKSUM_IS_VALID, CWR, FIN, FLAGS, Layout, MAX_HEADERS, NEEDS_CHECKSUM, PSH, SEQUENCE,
    UDP_LENGTH, finish_checksum, has_wrong_checksum,
};

/// More than 64 KiB of TCP has at the least MSS. Only a forged header asks for more.
const MAX_SEGMENTS: usize = 2048;

/// `read` is a virtio header and a whole IPv4 packet, and is spoilt. Gives `None`, and nothing to
/// `each`, if the packet is malformed or has a wrong checksum.
pub fn split(read: &mut [u8], mut each: impl FnMut(&mut [u8])) -> Option<()> {
    let offloads = VirtioNetHdr::decode(read).ok()?;
    let packet = &mut read[HEADROOM..];
    if offloads.gso_size > 0 {
        return segment(packet, offloads.gso_size.into(), each);
    }
    if offloads.flags & NEEDS_CHECKSUM != 0 {
        let start = usize::from(offloads.csum_start);
        let at = start + usize::from(offloads.csum_offset);
        packet.get(at + 1)?;
        finish_checksum(packet, start, at);
    } else if offloads.flags & CHECKSUM_IS_VALID == 0 && has_wrong_checksum(packet) {
        // It was damaged on its way to this machine, and the peer takes our word for it.
        return None;
    }
    each(packet);
    Some(())
}

fn segment(packet: &mut [u8], size: usize, mut each: impl FnMut(&mut [u8])) -> Option<()> {
    let layout = Layout::of(packet)?;
    let Layout { transport, payload, .. } = layout;
    let mut saved = [0; MAX_HEADERS];
    let headers = &mut saved[..payload];
    headers.copy_from_slice(&packet[..payload]);
    let total = packet.len() - payload;
    if total.div_ceil(size) > MAX_SEGMENTS {
        return None;
    }
    for (number, offset) in (0..total).step_by(size).enumerate() {
        let end = total.min(offset + size);
        let segment = &mut packet[offset..payload + end];
        segment[..payload].copy_from_slice(headers);
        packet::set_word(segment, 4, packet::word(headers, 4).wrapping_add(number as u16));
        packet::finish_header(segment, transport);
        if layout.protocol == TCP {
            let sequence = layout.sequence(headers).wrapping_add(offset as u32);
            segment[transport + SEQUENCE..][..4].copy_from_slice(&sequence.to_be_bytes());
            if offset > 0 {
                segment[transport + FLAGS] &= !CWR;
            }
            if end < total {
                segment[transport + FLAGS] &= !(FIN | PSH);
            }
        } else {
            packet::set_word(segment, transport + UDP_LENGTH, (segment.len() - transport) as u16);
        }
        packet::set_word(segment, layout.checksum_at(), layout.pseudo_header_sum(segment));
        finish_checksum(segment, transport, layout.checksum_at());
        each(segment);
    }
    Some(())
}
