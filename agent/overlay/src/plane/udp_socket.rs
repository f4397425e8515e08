//! A Linux UDP socket that sends and receives many datagrams in one call (GSO and GRO).

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mesh::packet::Ecn;
use model::{Problem, Result};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg, setsockopt, sockopt};
use quinn_udp::{RecvMeta, UdpSocketState};
use socket2::{Domain, Type};

use super::io::{Datagrams, Envelope, Udp};

const SOCKET_BUFFER: usize = 7 << 20;
/// One call receives up to this many datagrams, each of which the kernel may have merged (GRO).
const RECEIVE_BATCH: usize = 4;
const MAX_MERGED: usize = 1 << 16;

pub struct OffloadSocket {
    socket: UdpSocket,
    state: UdpSocketState,
    max_segments: AtomicUsize,
}

impl OffloadSocket {
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        let state = UdpSocketState::new((&socket).into())?;
        // With the timestamp that it asks for, quinn-udp has no room for a merged datagram's ECN mark.
        setsockopt(&socket, sockopt::ReceiveTimestampns, &false)?;
        Ok(Self { max_segments: state.max_gso_segments().into(), state, socket })
    }

    /// quinn-udp's own send gives up GSO and ECN for good at the first `EINVAL`, which a blackhole
    /// route or a smaller MTU causes too.
    fn send_in_one_call(&self, to: SocketAddr, datagrams: Datagrams<'_>) -> nix::Result<()> {
        let Datagrams { contents, segment_size, ecn } = datagrams;
        let tos = ecn as u8;
        let traffic_class = tos.into();
        let size = segment_size as u16;
        let mark = match to {
            SocketAddr::V4(_) => ControlMessage::Ipv4Tos(&tos),
            SocketAddr::V6(_) => ControlMessage::Ipv6TClass(&traffic_class),
        };
        let both = [mark, ControlMessage::UdpGsoSegments(&size)];
        let controls = if contents.len() > segment_size { &both[..] } else { &both[..1] };
        let contents = [IoSlice::new(contents)];
        let to = SockaddrStorage::from(to);
        sendmsg(self.socket.as_raw_fd(), &contents, controls, MsgFlags::empty(), Some(&to))
            .map(drop)
    }
}

impl AsFd for OffloadSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Udp for OffloadSocket {
    fn max_segments(&self) -> usize {
        self.max_segments.load(Relaxed)
    }

    fn send(&self, to: SocketAddr, datagrams: Datagrams<'_>) -> bool {
        let sent = self.send_in_one_call(to, datagrams);
        if !matches!(sent, Err(Errno::EIO | Errno::EINVAL)) || datagrams.each().len() < 2 {
            return sent.is_ok();
        }
        // The driver lacks the offload only if the same datagrams can leave one at a time.
        let send_alone =
            |contents| self.send_in_one_call(to, Datagrams { contents, ..datagrams }).is_ok();
        let are_sent = datagrams.each().all(send_alone);
        if are_sent {
            self.max_segments.store(1, Relaxed);
        }
        are_sent
    }

    fn receive(&self, buffer: &mut Vec<u8>, each: &mut dyn FnMut(Envelope, &[u8])) -> bool {
        if buffer.is_empty() {
            // Unlike `resize`, this leaves the pages untouched until the kernel writes to them.
            *buffer = vec![0; RECEIVE_BATCH * MAX_MERGED];
        }
        let mut chunks = buffer.chunks_mut(MAX_MERGED);
        let mut buffers: [_; RECEIVE_BATCH] =
            std::array::from_fn(|_| IoSliceMut::new(chunks.next().unwrap_or_default()));
        let mut metas = [RecvMeta::default(); RECEIVE_BATCH];
        let count = self.state.recv((&self.socket).into(), &mut buffers, &mut metas).unwrap_or(0);
        for (meta, buffer) in metas.iter().zip(&buffers).take(count) {
            let from = SocketAddr::new(meta.addr.ip().to_canonical(), meta.addr.port());
            let envelope =
                Envelope { from, ecn: Ecn::from_bits(meta.ecn.map_or(0, |ecn| ecn as u8)) };
            if meta.len == 0 {
                each(envelope, &[]);
            }
            for datagram in buffer[..meta.len].chunks(meta.stride.max(1)) {
                each(envelope, datagram);
            }
        }
        count == RECEIVE_BATCH
    }
}

pub fn enlarge_buffers(socket: &socket2::Socket) -> io::Result<()> {
    // Only a privileged process may go past the system's limit.
    let forced = setsockopt(socket, sockopt::RcvBufForce, &SOCKET_BUFFER);
    if forced.and_then(|()| setsockopt(socket, sockopt::SndBufForce, &SOCKET_BUFFER)).is_err() {
        socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
    }
    Ok(())
}

/// A socket for IPv4 and, where the machine has it, IPv6. Several may share one port.
pub fn bind(port: u16) -> Result<UdpSocket> {
    let open = |address: SocketAddr| {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_port(true)?;
        enlarge_buffers(&socket)?;
        socket.bind(&address.into())?;
        io::Result::Ok(socket.into())
    };
    open((Ipv6Addr::UNSPECIFIED, port).into())
        .or_else(|_| open((Ipv4Addr::UNSPECIFIED, port).into()))
        .map_err(|error| {
            Problem::new(
                format!("cannot listen on UDP port {port}"),
                error.to_string(),
                "Free the port, or choose another.",
            )
        })
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    /// The overlay's kind of socket, and its own address on loopback.
    fn on_loopback() -> (OffloadSocket, SocketAddr) {
        let socket = bind(0).unwrap();
        let port = socket.local_addr().unwrap().port();
        (OffloadSocket::new(socket).unwrap(), (Ipv4Addr::LOCALHOST, port).into())
    }

    /// The length and the mark of the next so many datagrams.
    fn received(socket: &OffloadSocket, count: usize) -> Vec<(usize, Ecn)> {
        let mut all = Vec::new();
        while all.len() < count {
            let readable = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], 60_000_u16);
            assert_eq!(readable, Ok(1));
            socket.receive(&mut Vec::new(), &mut |it, bytes| all.push((bytes.len(), it.ecn)));
        }
        all
    }

    #[test]
    fn a_batch_that_cannot_be_delivered_costs_neither_the_offload_nor_the_marks() {
        let (socket, address) = on_loopback();
        let batch = Datagrams { contents: &[7; 250], segment_size: 100, ecn: Ecn::Ce };
        assert!(!socket.send((Ipv4Addr::LOCALHOST, 0).into(), batch));
        assert!(socket.max_segments() > 1);
        assert!(socket.send(address, batch));
        assert_eq!(received(&socket, 3), [(100, Ecn::Ce), (100, Ecn::Ce), (50, Ecn::Ce)]);
    }

    #[test]
    fn a_batch_that_the_kernel_cannot_split_leaves_one_datagram_at_a_time() {
        let (socket, address) = on_loopback();
        // The kernel splits at most 128 datagrams.
        let batch = Datagrams { contents: &[7; 130], segment_size: 1, ecn: Ecn::Ce };
        assert!(socket.send(address, batch));
        assert_eq!(socket.max_segments(), 1);
        assert_eq!(received(&socket, 130), [(1, Ecn::Ce); 130]);
    }
}
