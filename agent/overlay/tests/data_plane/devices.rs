//! A TUN queue and a UDP socket in memory.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use mesh::packet::Ecn;
use nodegraft_overlay::lock;
use nodegraft_overlay::plane::io::{Datagrams, Envelope, HEADROOM, Tun, Udp, WorkerIo};
use tun_rs::VirtioNetHdr;

/// One call of [`Udp::send`].
#[derive(Clone)]
pub struct UdpSend {
    pub to: SocketAddr,
    pub datagrams: Vec<Vec<u8>>,
    pub ecn: Ecn,
}

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Queues {
    /// What the machine has routed into the interface.
    pub tun_reads: VecDeque<(VirtioNetHdr, Vec<u8>)>,
    pub tun_writes: Vec<(VirtioNetHdr, Vec<u8>)>,
    pub udp_arrivals: VecDeque<(Envelope, Vec<u8>)>,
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
        WorkerIo { tun: Box::new(self.clone()), udp: Arc::new(self.clone()) }
    }

    fn run_hook(&self, slot: impl FnOnce(&mut Queues) -> &mut Option<Hook>) {
        if let Some(hook) = self.with(|queues| slot(queues).take()) {
            hook();
        }
    }
}

impl Tun for Devices {
    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some((offloads, packet)) = self.with(|queues| queues.tun_reads.pop_front()) else {
            self.run_hook(|queues| &mut queues.when_tun_is_drained);
            return Err(io::ErrorKind::WouldBlock.into());
        };
        offloads.encode(buffer)?;
        buffer[HEADROOM..][..packet.len()].copy_from_slice(&packet);
        Ok(HEADROOM + packet.len())
    }

    fn send(&self, packet: &[u8]) {
        let offloads = VirtioNetHdr::decode(packet).unwrap();
        self.with(|queues| queues.tun_writes.push((offloads, packet[HEADROOM..].to_vec())));
    }

    fn takes_merged(&self, _: u8) -> bool {
        !self.with(|queues| queues.without_offloads)
    }
}

impl Udp for Devices {
    fn max_segments(&self) -> usize {
        if self.with(|queues| queues.without_offloads) { 1 } else { 64 }
    }

    fn send(&self, to: SocketAddr, batch: Datagrams<'_>) -> bool {
        self.run_hook(|queues| &mut queues.during_next_send);
        let datagrams: Vec<_> = batch.each().map(<[u8]>::to_vec).collect();
        assert!(datagrams.len() <= self.max_segments() && batch.contents.len() <= 65_487, "EINVAL");
        self.with(|queues| {
            if !queues.sends_fail {
                lock(&queues.udp_sends).push(UdpSend { to, datagrams, ecn: batch.ecn });
            }
            !queues.sends_fail
        })
    }

    fn receive(&self, _: &mut Vec<u8>, each: &mut dyn FnMut(Envelope, &[u8])) -> bool {
        let arrival = self.with(|queues| queues.udp_arrivals.pop_front());
        arrival.inspect(|(envelope, datagram)| each(*envelope, datagram)).is_some()
    }
}
