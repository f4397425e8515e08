//! A TUN queue and a UDP socket in memory. They split and merge packets with the same library
//! calls as the real ones.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use nodegraft_overlay::lock;
use nodegraft_overlay::plane::io::{HEADROOM, Segments, Tun, Udp, WorkerIo};
use tun_rs::{GROTable, VIRTIO_NET_HDR_GSO_TCPV4, VirtioNetHdr, gso_split, handle_gro};

/// One call of [`Udp::send`].
#[derive(Clone)]
pub struct UdpSend {
    pub to: SocketAddr,
    pub datagrams: Vec<Vec<u8>>,
}

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Queues {
    /// What the machine has routed into the interface, each with its TCP segment size if the
    /// kernel has left it to be split.
    pub tun_reads: VecDeque<(Vec<u8>, Option<u16>)>,
    pub tun_writes: Vec<Vec<u8>>,
    pub udp_arrivals: VecDeque<(SocketAddr, Vec<u8>)>,
    /// Shared by a machine's workers, so that it keeps the order of all their sends.
    pub udp_sends: Arc<Mutex<Vec<UdpSend>>>,
    pub without_offloads: bool,
    pub sends_fail: bool,
    /// These run once, in the middle of the call.
    pub during_next_send: Option<Hook>,
    pub when_tun_is_drained: Option<Hook>,
}

#[derive(Clone, Default)]
pub struct Devices(Arc<Mutex<Queues>>);

impl Devices {
    pub fn with<T>(&self, action: impl FnOnce(&mut Queues) -> T) -> T {
        action(&mut lock(&self.0))
    }

    pub fn io(&self) -> WorkerIo {
        WorkerIo { tun: Box::new(self.clone()), udp: Box::new(self.clone()) }
    }

    fn run_hook(&self, slot: impl FnOnce(&mut Queues) -> &mut Option<Hook>) {
        if let Some(hook) = self.with(|queues| slot(queues).take()) {
            hook();
        }
    }
}

impl Tun for Devices {
    fn receive(&self, segments: &mut Segments) -> io::Result<usize> {
        let Some((mut packet, mss)) = self.with(|queues| queues.tun_reads.pop_front()) else {
            self.run_hook(|queues| &mut queues.when_tun_is_drained);
            return Err(io::ErrorKind::WouldBlock.into());
        };
        let Some(gso_size) = mss else {
            segments.packets[0][..packet.len()].copy_from_slice(&packet);
            segments.sizes[0] = packet.len();
            return Ok(1);
        };
        let header = VirtioNetHdr {
            flags: 1,
            gso_type: VIRTIO_NET_HDR_GSO_TCPV4,
            hdr_len: 40,
            gso_size,
            csum_start: 20,
            csum_offset: 16,
        };
        gso_split(&mut packet, header, &mut segments.packets, &mut segments.sizes, 0, false)
    }

    fn send_batch(&self, packets: &mut [Vec<u8>], _: &mut GROTable) {
        let mut written = Vec::new();
        if self.with(|queues| queues.without_offloads) {
            written.extend(0..packets.len());
        } else {
            let mut tcp_flows = Default::default();
            let mut udp_flows = Default::default();
            handle_gro(packets, HEADROOM, &mut tcp_flows, &mut udp_flows, false, &mut written)
                .unwrap();
        }
        for at in written {
            Tun::send(self, &packets[at][HEADROOM..]);
        }
    }

    fn send(&self, packet: &[u8]) {
        self.with(|queues| queues.tun_writes.push(packet.to_vec()));
    }
}

impl Udp for Devices {
    fn max_segments(&self) -> usize {
        if self.with(|queues| queues.without_offloads) { 1 } else { 64 }
    }

    fn send(&self, to: SocketAddr, contents: &[u8], segment_size: Option<usize>) -> bool {
        self.run_hook(|queues| &mut queues.during_next_send);
        let datagrams = contents.chunks(segment_size.unwrap_or(usize::MAX));
        let datagrams: Vec<_> = datagrams.map(<[u8]>::to_vec).collect();
        assert!(datagrams.len() <= self.max_segments() && contents.len() <= 65_487, "EINVAL");
        self.with(|queues| {
            if !queues.sends_fail {
                lock(&queues.udp_sends).push(UdpSend { to, datagrams });
            }
            !queues.sends_fail
        })
    }

    fn receive(&self, _: &mut Vec<u8>, each: &mut dyn FnMut(SocketAddr, &[u8])) -> bool {
        let arrival = self.with(|queues| queues.udp_arrivals.pop_front());
        arrival.inspect(|(from, datagram)| each(*from, datagram)).is_some()
    }
}
