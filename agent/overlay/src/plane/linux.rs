//! The data plane on Linux: TUN queues and UDP sockets with their offloads, and a thread for each
//! pair. Where the kernel lacks an offload, packets go one at a time.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use host::interfaces;
use host::netlink::{Monitor, NetworkChange};
use ipnet::IpNet;
use mesh::map::{Member, Network};
use mesh::packet::TCP;
use model::{Problem, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::SockRef;
use tun_rs::{DeviceBuilder, SyncDevice};

use super::context::Stun;
use super::handle::{Plane, Worker};
use super::io::{HEADROOM, Tun, Udp, WorkerIo};
use super::udp_socket::{OffloadSocket, enlarge_buffers};
use crate::enrolment::PrivateKey;

/// How soon the reader of a peer's own socket notices that it is no longer used.
const OWN_SOCKET_POLL_MS: u16 = 2000;
/// How soon a failed listing of the machine's addresses is repeated.
const RELIST: Duration = Duration::from_secs(1);

/// Without offloads the kernel has no virtio header.
impl Tun for Arc<SyncDevice> {
    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = if self.tcp_gso() { 0 } else { HEADROOM };
        buffer[..start].fill(0);
        Ok(start + self.recv(&mut buffer[start..])?)
    }

    fn send(&self, packet: &[u8]) {
        let _ = SyncDevice::send(self, if self.tcp_gso() { packet } else { &packet[HEADROOM..] });
    }

    fn takes_merged(&self, protocol: u8) -> bool {
        if protocol == TCP { self.tcp_gso() } else { self.udp_gso() }
    }
}

/// The devices of one worker.
struct Devices {
    queue: Arc<SyncDevice>,
    socket: Arc<OffloadSocket>,
}

impl Devices {
    fn open_all(interface: &str, sockets: Vec<UdpSocket>) -> io::Result<Vec<Self>> {
        let attach = |offload| {
            DeviceBuilder::new()
                .name(interface)
                .offload(offload)
                .multi_queue(true)
                .inherit_enable_state()
                .build_sync()
        };
        let first = attach(true).or_else(|_| attach(false))?;
        let mut queues =
            (1..sockets.len()).map(|_| first.try_clone()).collect::<io::Result<Vec<_>>>()?;
        queues.push(first);
        let pair = |(queue, socket): (SyncDevice, UdpSocket)| {
            queue.set_nonblocking(true)?;
            Ok(Self { queue: queue.into(), socket: OffloadSocket::new(socket)?.into() })
        };
        queues.into_iter().zip(sockets).map(pair).collect()
    }

    fn io(&self) -> WorkerIo {
        WorkerIo { tun: Box::new(self.queue.clone()), udp: self.socket.clone() }
    }

    /// It returns only when the interface is gone.
    fn serve(&self, mut worker: Worker) -> io::Error {
        loop {
            let mut descriptors = [self.queue.as_fd(), self.socket.as_fd()]
                .map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
            let wait = if worker.has_backlog() { PollTimeout::ZERO } else { PollTimeout::NONE };
            match poll(&mut descriptors, wait) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return error.into(),
            }
            let [queue, socket] =
                descriptors.map(|descriptor| descriptor.revents().unwrap_or(PollFlags::empty()));
            if queue.contains(PollFlags::POLLERR) {
                // The same flag is raised while the interface is merely down.
                if let Err(error) = self.queue.name() {
                    return error;
                }
                std::thread::sleep(Duration::from_millis(100));
            }
            if queue.contains(PollFlags::POLLIN) {
                worker.on_tun_readable();
            }
            worker.send();
            if !socket.is_empty() {
                worker.on_udp_readable();
            }
        }
    }
}

/// Without one of its workers a share of all traffic would vanish, so the process must start anew.
struct ExitOnDrop;

impl Drop for ExitOnDrop {
    fn drop(&mut self) {
        std::process::exit(1);
    }
}

/// Attaches to an interface that exists already, and starts one worker for each socket. The caller
/// then drives [`Plane::run_timers`] and [`follow_local_networks`].
pub fn start(
    interface: &str,
    sockets: Vec<UdpSocket>,
    key: &PrivateKey,
    own: Member,
    network: Network,
    stun: Stun,
) -> Result<Arc<Plane>> {
    let unusable = |error: io::Error| {
        let fix = "Check that /dev/net/tun exists, and that no other process uses the interface.";
        Problem::new(format!("cannot attach to the interface {interface}"), error.to_string(), fix)
    };
    let devices = Devices::open_all(interface, sockets).map_err(unusable)?;
    let workers = devices.iter().map(Devices::io).collect();
    let plane = Arc::new(Plane::new(workers, key, own, network, stun)?);
    // A hub's own addresses must be closed before its first packet.
    plane.set_local_networks(cidrs(&interfaces::networks()?));
    for (number, devices) in devices.into_iter().enumerate() {
        let plane = plane.clone();
        let work = move || {
            let _exit = ExitOnDrop;
            let error = devices.serve(plane.worker(number));
            tracing::error!("the overlay's interface is gone: {error}");
        };
        std::thread::Builder::new()
            .name(format!("tunnel-{number}"))
            .spawn(work)
            .map_err(unusable)?;
    }
    Ok(plane)
}

/// Has a socket carry what goes to one peer at `to`, with a thread to read it. The result lives for
/// as long as that socket is in use.
pub fn adopt_socket(
    plane: &Arc<Plane>,
    peer: Ipv4Addr,
    to: SocketAddr,
    socket: UdpSocket,
) -> io::Result<Weak<dyn Udp>> {
    enlarge_buffers(&SockRef::from(&socket))?;
    let socket = Arc::new(OffloadSocket::new(socket)?);
    let in_use = Arc::downgrade(&socket);
    let mut worker = plane.worker(0);
    let read = move || {
        while let Some(socket) = in_use.upgrade() {
            let mut descriptor = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
            if poll(&mut descriptor, OWN_SOCKET_POLL_MS).is_ok_and(|ready| ready > 0) {
                worker.receive_from(&*socket);
            }
        }
    };
    std::thread::Builder::new().name("tunnel-probed".into()).spawn(read)?;
    let socket: Arc<dyn Udp> = socket;
    plane.set_own_socket(peer, to, socket.clone());
    Ok(Arc::downgrade(&socket))
}

fn cidrs(networks: &[(String, IpNet)]) -> Vec<IpNet> {
    networks.iter().map(|(_, cidr)| *cidr).collect()
}

/// Keeps the data plane told of this machine's addresses. `on_change` gets them at the start, and
/// whenever they or a default route change. It returns only if the kernel cannot be watched.
pub async fn follow_local_networks(
    plane: &Plane,
    mut on_change: impl FnMut(&[(String, IpNet)]),
) -> Result<()> {
    let mut monitor = Monitor::subscribe()?;
    let mut known = None;
    let mut change = NetworkChange::default();
    loop {
        let networks = match interfaces::networks() {
            Ok(networks) => networks,
            Err(problem) => {
                tracing::warn!("{}", problem.one_line());
                tokio::time::sleep(RELIST).await;
                continue;
            }
        };
        // Most notifications are of pods' interfaces, which come and go without an address.
        if change.default_route || known.as_ref() != Some(&networks) {
            plane.set_local_networks(cidrs(&networks));
            on_change(&networks);
            known = Some(networks);
        }
        change = monitor.changed().await?;
    }
}
