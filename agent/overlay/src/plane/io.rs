//! What the data plane needs of a TUN queue and of a UDP socket. No call blocks.

use std::io;
use std::net::SocketAddr;

use mesh::MTU;
use tun_rs::{GROTable, VIRTIO_NET_HDR_LEN};

/// After this many packets in one direction, the other gets its turn.
pub(super) const TURN: usize = 256;
/// The most packets that one read of a TUN queue may be split into.
pub(super) const MAX_SEGMENTS: usize = 128;
/// The free bytes before each packet that is given to [`Tun::send_batch`].
pub const HEADROOM: usize = VIRTIO_NET_HDR_LEN;

/// One queue of the overlay's interface.
pub trait Tun: Send + Sync {
    /// Reads once, and says into how many `segments` that was split (GSO). They share their
    /// addresses. With nothing to read, the error is `WouldBlock`.
    fn receive(&self, segments: &mut Segments) -> io::Result<usize>;

    /// Delivers packets, and may first merge them in their buffers' spare capacity (GRO).
    fn send_batch(&self, packets: &mut [Vec<u8>], gro: &mut GROTable);

    fn send(&self, packet: &[u8]);
}

pub trait Udp: Send + Sync {
    /// How many datagrams one send may hold (GSO).
    fn max_segments(&self) -> usize;

    /// With `segment_size`, `contents` is a batch of datagrams of that size, of which the last may
    /// be shorter. It says whether they were taken.
    fn send(&self, to: SocketAddr, contents: &[u8], segment_size: Option<usize>) -> bool;

    /// Reads once into `buffer`, passes each datagram on, and says whether more may be waiting.
    fn receive(&self, buffer: &mut Vec<u8>, each: &mut dyn FnMut(SocketAddr, &[u8])) -> bool;
}

/// What one worker reads and writes.
pub struct WorkerIo {
    pub tun: Box<dyn Tun>,
    pub udp: Box<dyn Udp>,
}

/// The buffers for one read of a TUN queue.
pub struct Segments {
    /// For the read itself, before it is split.
    pub raw: Vec<u8>,
    pub packets: Vec<[u8; MTU as usize]>,
    pub sizes: Vec<usize>,
}

impl Default for Segments {
    fn default() -> Self {
        Self {
            raw: vec![0; VIRTIO_NET_HDR_LEN + 65_535],
            packets: vec![[0; MTU as usize]; MAX_SEGMENTS],
            sizes: vec![0; MAX_SEGMENTS],
        }
    }
}
