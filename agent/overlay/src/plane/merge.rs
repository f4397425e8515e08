//! Merges the segments of a flow that follow each other into one packet for the kernel (GRO).
//!
//! A packet is decrypted to where its payload would continue the one before, so merging copies only
//! headers. No checksum is verified, here or by the kernel: the sender has made or verified it, and
//! the cipher has covered the way since.

use mesh::packet::{self, DONT_FRAGMENT, TCP};
use tun_rs::{VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_UDP_L4, VirtioNetHdr};

use super::io::{HEADROOM, MAX_PACKET, Tun};
use super::offload::{ACK, ECE, FLAGS, Layout, MAX_HEADERS, NEEDS_CHECKSUM, PSH, UDP_LENGTH};
use super::wireguard::ROOM;

/// The kernel's limit for UDP.
const MAX_SEGMENTS: usize = 64;
/// A packet with IP options is not merged.
const IP_HEADER: usize = 20;

#[derive(Default)]
pub struct Merger {
    /// A virtio header, the run's packet, and room for the next.
    buffer: Vec<u8>,
    run: Option<Run>,
}

/// A packet that more segments may join.
#[derive(Clone, Copy)]
struct Run {
    layout: Layout,
    segment_size: usize,
    segments: usize,
    length: usize,
}

impl Run {
    fn starting_with(packet: &[u8]) -> Option<Self> {
        let layout = Layout::of(packet)?;
        let segment_size = packet.len() - layout.payload;
        let is_plain = match layout.protocol {
            TCP => packet[IP_HEADER + FLAGS] & !ECE == ACK,
            _ => is_plain_udp(layout, packet, packet.len()),
        };
        let run = Self { layout, segment_size, segments: 1, length: packet.len() };
        (layout.transport == IP_HEADER && segment_size > 0 && is_plain).then_some(run)
    }

    /// `first` and `next` are the headers of its first packet, and of one of `length` bytes.
    fn is_continued_by(&self, first: &[u8], next: &[u8], length: usize) -> bool {
        let Self { layout, segment_size, segments, .. } = *self;
        let same = |from: usize, to: usize| first[from..to] == next[from..to];
        let has_next_id = packet::word(first, 6) & DONT_FRAGMENT != 0
            || packet::word(next, 4) == packet::word(first, 4).wrapping_add(segments as u16);
        // That is all of the IP header but its length, ID and checksum, and then the ports.
        let is_same_flow = same(0, 2) && same(6, 10) && same(12, 24);
        let fits = (layout.payload + 1..=layout.payload + segment_size).contains(&length);
        if !(fits && is_same_flow && has_next_id) {
            return false;
        }
        if layout.protocol != TCP {
            return is_plain_udp(layout, next, length);
        }
        let sequence = layout.sequence(first).wrapping_add((self.length - layout.payload) as u32);
        // These are the acknowledgement and the header's length, the window, and the options.
        let has_same_state = same(28, 33) && same(34, 36) && same(38, layout.payload);
        has_same_state
            && layout.sequence(next) == sequence
            && next[IP_HEADER + FLAGS] & !PSH == first[IP_HEADER + FLAGS]
    }

    fn is_full(&self) -> bool {
        self.length - self.layout.payload < self.segments * self.segment_size
            || self.length + self.segment_size > MAX_PACKET
            || self.segments == MAX_SEGMENTS
    }

    /// Fills in the headers, and gives the virtio header.
    fn finish(&self, packet: &mut [u8]) -> VirtioNetHdr {
        let layout = self.layout;
        if self.segments == 1 {
            return VirtioNetHdr::default();
        }
        packet::finish_header(packet, IP_HEADER);
        packet::set_word(packet, layout.checksum_at(), layout.pseudo_header_sum(packet));
        let gso_type = if layout.protocol == TCP {
            VIRTIO_NET_HDR_GSO_TCPV4
        } else {
            packet::set_word(packet, IP_HEADER + UDP_LENGTH, (packet.len() - IP_HEADER) as u16);
            VIRTIO_NET_HDR_GSO_UDP_L4
        };
        VirtioNetHdr {
            flags: NEEDS_CHECKSUM,
            gso_type,
            hdr_len: layout.payload as u16,
            gso_size: self.segment_size as u16,
            csum_start: IP_HEADER as u16,
            csum_offset: (layout.checksum_at() - IP_HEADER) as u16,
        }
    }
}

fn is_plain_udp(layout: Layout, headers: &[u8], length: usize) -> bool {
    let stated = packet::word(headers, IP_HEADER + UDP_LENGTH);
    layout.has_checksum(headers) && usize::from(stated) + IP_HEADER == length
}

impl Merger {
    /// `write` gets [`ROOM`] bytes, and gives the length of the packet that it has put there, if any.
    pub fn push(&mut self, tun: &dyn Tun, write: impl FnOnce(&mut [u8]) -> Option<usize>) {
        self.buffer.resize(HEADROOM + MAX_PACKET + ROOM, 0);
        let packets = &mut self.buffer[HEADROOM..];
        let Some(run) = &mut self.run else {
            if let Some(length) = write(&mut packets[..ROOM]) {
                self.begin(tun, length);
            }
            return;
        };
        // The new packet's headers land on the end of the run, and the two are then swapped back.
        let at = run.length - run.layout.payload;
        let mut saved = [0; MAX_HEADERS];
        let headers = &mut saved[..run.layout.payload];
        headers.copy_from_slice(&packets[at..run.length]);
        let written = write(&mut packets[at..at + ROOM]);
        headers.swap_with_slice(&mut packets[at..run.length]);
        let Some(length) = written else { return };

        if run.is_continued_by(packets, headers, length) {
            run.length = at + length;
            run.segments += 1;
            let is_pushed = run.layout.protocol == TCP && headers[IP_HEADER + FLAGS] & PSH != 0;
            if is_pushed {
                packets[IP_HEADER + FLAGS] |= PSH;
            }
            if is_pushed || run.is_full() {
                self.deliver(tun);
            }
        } else {
            self.deliver(tun);
            let packets = &mut self.buffer[HEADROOM..];
            packets[at..][..headers.len()].copy_from_slice(headers);
            packets.copy_within(at..at + length, 0);
            self.begin(tun, length);
        }
    }

    fn begin(&mut self, tun: &dyn Tun, length: usize) {
        let run = Run::starting_with(&self.buffer[HEADROOM..][..length]);
        self.run = run.filter(|run| tun.takes_merged(run.layout.protocol));
        if self.run.is_none() {
            self.send(tun, VirtioNetHdr::default(), length);
        }
    }

    pub fn deliver(&mut self, tun: &dyn Tun) {
        if let Some(run) = self.run.take() {
            let offloads = run.finish(&mut self.buffer[HEADROOM..][..run.length]);
            self.send(tun, offloads, run.length);
        }
    }

    fn send(&mut self, tun: &dyn Tun, offloads: VirtioNetHdr, length: usize) {
        offloads.encode(&mut self.buffer).expect("the buffer starts with room for it");
        tun.send(&self.buffer[..HEADROOM + length]);
    }
}
