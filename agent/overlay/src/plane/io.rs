//! What the data plane needs of a TUN queue and of a UDP socket. No call blocks.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use mesh::packet::Ecn;

/// After about this many packets in one direction, the other gets its turn.
pub(super) const TURN: usize = 128;
/// The virtio header before each packet of a TUN queue, which describes its offloads.
pub const HEADROOM: usize = tun_rs::VIRTIO_NET_HDR_LEN;
/// The largest packet of a TUN queue. It stands for many segments of one flow.
pub const MAX_PACKET: usize = 65_535;

/// One queue of the overlay's interface. Each packet comes and goes after its virtio header.
pub trait Tun: Send + Sync {
    /// With nothing to read, the error is `WouldBlock`.
    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize>;

    fn send(&self, packet: &[u8]);

    /// Whether it takes several segments of this IP protocol as one packet.
    fn takes_merged(&self, protocol: u8) -> bool;
}

/// Datagrams of `segment_size` side by side, of which the last may be shorter.
#[derive(Clone, Copy)]
pub struct Datagrams<'a> {
    pub contents: &'a [u8],
    pub segment_size: usize,
    pub ecn: Ecn,
}

impl<'a> Datagrams<'a> {
    pub fn one(contents: &'a [u8]) -> Self {
        Self { contents, segment_size: contents.len().max(1), ecn: Ecn::NotEct }
    }

    pub fn each(&self) -> std::slice::Chunks<'a, u8> {
        self.contents.chunks(self.segment_size)
    }
}

/// What came with a datagram.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub from: SocketAddr,
    pub ecn: Ecn,
}

pub trait Udp: Send + Sync {
    /// How many datagrams one send may hold (GSO).
    fn max_segments(&self) -> usize;

    /// Says whether they were taken.
    fn send(&self, to: SocketAddr, datagrams: Datagrams<'_>) -> bool;

    /// Reads once into `buffer`, passes each datagram on, and says whether more may be waiting.
    fn receive(&self, buffer: &mut Vec<u8>, each: &mut dyn FnMut(Envelope, &[u8])) -> bool;
}

/// What one worker reads and writes.
pub struct WorkerIo {
    pub tun: Box<dyn Tun>,
    pub udp: Arc<dyn Udp>,
}
