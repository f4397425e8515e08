//! The data plane as its users see it. It starts no thread and opens no device.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use ipnet::IpNet;
use mesh::map::{Member, Network};
use mesh::packet::Ecn;
use mesh::path::{Time, Transport};
use mesh::probe::ProbeKind;
use mesh::stun;
use model::Result;
use tokio::time::timeout;

use super::context::{Context, Stun};
use super::egress::OwnSocket;
use super::forwarder::{Forwarder, Forwarding};
use super::gso::GsoQueue;
use super::inbound::Ingress;
use super::io::{Datagrams, TURN, Udp, WorkerIo};
use super::merge::Merger;
use super::outbound::Outbound;
use super::peer::{Arrival, PathStatus};
use super::table::{PeerConfig, Table, TableConfig};
use super::udp_relay::UdpRelay;
use crate::drops::Drops;
use crate::enrolment::PrivateKey;
use crate::lock;
use crate::outbox::Outbox;

/// The handshake limiter's count must not stand forever.
const LONGEST_TICK: Duration = Duration::from_secs(5);

pub struct Plane {
    pub drops: Arc<Drops>,
    context: Context,
    workers: Vec<WorkerIo>,
    table: ArcSwap<Table>,
    /// Only those who replace the table take this lock.
    config: Mutex<TableConfig>,
    /// For the packets that were held.
    outbound: Mutex<Outbound>,
}

impl Plane {
    /// There must be at least one worker. Timers and relayed packets use the first one's devices.
    pub fn new(
        workers: Vec<WorkerIo>,
        key: &PrivateKey,
        own: Member,
        network: Network,
        stun: Stun,
    ) -> Result<Self> {
        assert!(!workers.is_empty(), "a data plane needs a worker");
        let context = Context::new(key.secret()?, own, stun);
        let drops = context.drops.clone();
        let config = TableConfig { network, ..TableConfig::default() };
        let table = ArcSwap::from_pointee(Table::default().rebuilt(&context, &config));
        Ok(Self {
            drops,
            context,
            workers,
            table,
            config: config.into(),
            outbound: Mutex::default(),
        })
    }

    pub fn worker(self: &Arc<Self>, number: usize) -> Worker {
        Worker {
            plane: self.clone(),
            number,
            outbound: Outbound::default(),
            datagrams: Vec::new(),
            merger: Merger::default(),
            forwarded: GsoQueue::default(),
        }
    }

    pub fn now(&self) -> Time {
        self.context.now()
    }

    /// Replaces the set of peers. One whose assignment is unchanged keeps its tunnel.
    pub fn set_peers(&self, peers: Vec<PeerConfig>) {
        let peers = peers.into_iter().map(|peer| (peer.member.address, peer));
        self.reconfigure(|config| config.peers = peers.collect());
    }

    /// Adds or replaces these peers, and removes those with `None`. Its cost depends on the number
    /// of all peers only where an assignment changes.
    pub fn change_peers(&self, changes: Vec<(Ipv4Addr, Option<PeerConfig>)>) {
        let mut config = lock(&self.config);
        let mut is_outdated = false;
        for (address, peer) in changes {
            if let Some(peer) = peer {
                is_outdated |= !self.table.load().update_in_place(&self.context, &peer);
                config.peers.insert(address, peer);
            } else {
                is_outdated |= config.peers.remove(&address).is_some();
            }
        }
        drop(config);
        if is_outdated {
            self.reconfigure(|_| {});
        }
        self.context.wake_timers.notify_one();
    }

    /// Whether it is on one of this machine's own networks.
    pub fn is_lan(&self, endpoint: SocketAddr) -> bool {
        self.table.load().endpoint(endpoint).lan
    }

    /// Every peer keeps its tunnel.
    pub fn set_network(&self, network: Network) {
        self.reconfigure(|config| config.network = network);
    }

    /// This machine's addresses tell which endpoints are on a LAN, and what a hub keeps closed.
    pub fn set_local_networks(&self, networks: Vec<IpNet>) {
        self.reconfigure(|config| config.local_networks = networks);
    }

    fn reconfigure(&self, change: impl FnOnce(&mut TableConfig)) {
        let mut config = lock(&self.config);
        change(&mut config);
        let table = self.table.load().rebuilt(&self.context, &config);
        self.table.store(Arc::new(table));
        self.context.wake_timers.notify_one();
    }

    /// The peers' NATs know only the old one, so the relay takes over without waiting for silence.
    pub fn on_new_public_address(&self) {
        self.table.load().peers().for_each(|peer| peer.doubt_path());
        self.context.wake_timers.notify_one();
    }

    /// Prefers this hub for what lies behind the gateway.
    pub fn set_gateway(&self, hub: Ipv4Addr) {
        self.context.set_gateway(hub);
    }

    /// For a node that has just attached to a hub which relays over UDP at `hub`.
    pub fn open_udp_relay(&self, hub: SocketAddr, outbox: Arc<Outbox>) -> Arc<UdpRelay> {
        self.context.udp_relays.open(self.context.own.address, hub, outbox)
    }

    /// For a hub, to admit nodes to its UDP relay.
    pub fn forwarder(&self) -> Arc<Forwarder> {
        self.context.forwarder.clone()
    }

    pub fn send_stun_request(&self, server: SocketAddr, id: stun::Id) {
        self.send_datagram(server, &stun::request(id));
    }

    /// From the tunnel's own port.
    pub fn send_datagram(&self, to: SocketAddr, datagram: &[u8]) {
        self.workers[0].udp.send(to, Datagrams::one(datagram));
    }

    /// A ping that the peer will accept by any way. Its pong is ignored.
    pub fn ping_for(&self, address: Ipv4Addr) -> Option<Vec<u8>> {
        let table = self.table.load();
        Some(table.by_address(address)?.encode_probe(&self.context, ProbeKind::Ping, 0, 0))
    }

    pub fn is_probe_from(&self, address: Ipv4Addr, datagram: &[u8]) -> bool {
        let table = self.table.load();
        table.by_address(address).is_some_and(|peer| peer.has_sent(&self.context, datagram))
    }

    /// Asks a peer to probe this machine's ports.
    pub fn invite(&self, address: Ipv4Addr) {
        let table = self.table.load();
        let Some(peer) = table.by_address(address) else { return };
        let invitation = peer.encode_probe(&self.context, ProbeKind::Invitation, 0, 0);
        peer.with_connection(&self.context, &*self.workers[0].udp, self.now(), |locked| {
            locked.deferred.push_probe(Transport::Relay, invitation);
        });
    }

    /// From now on, what goes to a peer at `to` leaves by this socket. The caller has it read by
    /// [`Worker::receive_from`]. It is dropped once it is not the path.
    pub fn set_own_socket(&self, address: Ipv4Addr, to: SocketAddr, udp: Arc<dyn Udp>) {
        if let Some(peer) = self.table.load().by_address(address) {
            peer.set_own_socket(OwnSocket { to, udp, since: self.now() });
        }
        self.probe(address);
    }

    /// Drives probes and WireGuard's timers once, and says when that is next due.
    pub fn tick(&self) -> Duration {
        self.context.limiter.reset_count();
        let udp = &*self.workers[0].udp;
        let table = self.table.load();
        let soonest = table.peers().filter_map(|peer| peer.tick(&self.context, udp)).min();
        if !lock(&self.context.held).is_empty() {
            self.context.wake_held.notify_one();
        }
        soonest.unwrap_or(LONGEST_TICK)
    }

    /// Goes on with the packets that have waited for a relay, or for an old path to run empty.
    pub fn send_held(&self) {
        lock(&self.outbound).send_held(&self.context, &self.table.load(), &self.workers[0]);
    }

    pub async fn run_timers(&self) -> ! {
        let timers = async {
            loop {
                let _ = timeout(self.tick(), self.context.wake_timers.notified()).await;
            }
        };
        let held = async {
            loop {
                self.context.wake_held.notified().await;
                self.send_held();
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            never = timers => never,
            never = held => never,
        }
    }

    pub fn is_active(&self) -> bool {
        let now = self.now();
        self.table.load().peers().any(|peer| peer.path_status(now, Time::ZERO).active)
    }

    /// Only an answer by relay that came after `since` is reported.
    pub fn path_status(&self, address: Ipv4Addr, since: Time) -> Option<PathStatus> {
        Some(self.table.load().by_address(address)?.path_status(self.now(), since))
    }

    /// Probes a peer now, as if there were traffic for it.
    pub fn probe(&self, address: Ipv4Addr) {
        if let Some(peer) = self.table.load().by_address(address) {
            peer.probe_now(&self.context, &*self.workers[0].udp);
        }
    }
}

/// The buffers of one thread. Each call handles a bounded number of packets.
pub struct Worker {
    plane: Arc<Plane>,
    number: usize,
    outbound: Outbound,
    datagrams: Vec<u8>,
    merger: Merger,
    forwarded: GsoQueue,
}

impl Worker {
    pub fn on_tun_readable(&mut self) {
        let Plane { context, table, workers, .. } = &*self.plane;
        self.outbound.read(context, &table.load(), &workers[self.number]);
    }

    /// Whether [`Self::send`] has something to do.
    pub fn has_backlog(&self) -> bool {
        self.outbound.has_backlog()
    }

    pub fn send(&mut self) {
        self.outbound.send(&self.plane.context, &self.plane.workers[self.number]);
    }

    pub fn on_udp_readable(&mut self) {
        let plane = self.plane.clone();
        self.receive_from(&*plane.workers[self.number].udp);
    }

    pub fn receive_from(&mut self, socket: &dyn Udp) {
        let Plane { context, table, workers, .. } = &*self.plane;
        let io = &workers[self.number];
        let table = &table.load();
        let mut ingress =
            Ingress { context, table, io, now: context.now(), merger: &mut self.merger };
        let mut forwarding = Forwarding::new(&*io.udp, &context.drops, &mut self.forwarded);
        let mut handled = 0;
        let mut more = true;
        while more && handled < TURN {
            more = socket.receive(&mut self.datagrams, &mut |envelope, datagram| {
                handled += 1;
                ingress.on_udp(&mut forwarding, envelope, datagram);
            });
        }
        forwarding.flush();
        self.merger.deliver(&*io.tun);
    }
}

/// The packets that arrive over one connection between a node and a hub.
#[derive(Default)]
pub struct Inbound(Merger);

impl Inbound {
    /// Takes a packet that a hub relayed from `source`. Call [`Self::flush`] after a batch.
    pub fn relayed(&mut self, plane: &Plane, source: Ipv4Addr, datagram: &[u8]) {
        let mut ingress = Ingress {
            context: &plane.context,
            table: &plane.table.load(),
            io: &plane.workers[0],
            now: plane.now(),
            merger: &mut self.0,
        };
        ingress.on_relayed(Arrival::Relay, source, Ecn::NotEct, datagram);
    }

    pub fn flush(&mut self, plane: &Plane) {
        self.0.deliver(&*plane.workers[0].tun);
    }
}
