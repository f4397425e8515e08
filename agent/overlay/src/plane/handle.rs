//! The data plane as its users see it. It starts no thread and opens no device.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use ipnet::IpNet;
use mesh::map::{Member, Network};
use mesh::path::Time;
use mesh::stun;
use model::Result;

use super::context::{Context, Stun};
use super::forwarder::{Forwarder, Forwarding};
use super::gso::GsoQueue;
use super::inbound::{GroBatch, Ingress};
use super::io::{TURN, WorkerIo};
use super::outbound::Outbound;
use super::peer::{Arrival, PathStatus};
use super::table::{PeerConfig, Table, TableConfig};
use super::udp_relay::UdpRelay;
use crate::drops::Drops;
use crate::enrolment::PrivateKey;
use crate::lock;
use crate::wire::Outbox;

/// The handshake limiter's count must not stand forever.
const LONGEST_TICK: Duration = Duration::from_secs(5);

pub struct Plane {
    pub drops: Arc<Drops>,
    context: Context,
    workers: Vec<WorkerIo>,
    table: ArcSwap<Table>,
    /// Only those who replace the table take this lock.
    config: Mutex<TableConfig>,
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
        Ok(Self { drops, context, workers, table, config: config.into() })
    }

    pub fn worker(self: &Arc<Self>, number: usize) -> Worker {
        Worker {
            plane: self.clone(),
            number,
            outbound: Outbound::default(),
            datagrams: Vec::new(),
            batch: GroBatch::default(),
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
                is_outdated |= !self.table.load().update_in_place(&peer);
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
        self.workers[0].udp.send(server, &stun::request(id), None);
    }

    /// Drives probes and WireGuard's timers once, and says when that is next due.
    pub fn tick(&self) -> Duration {
        self.context.limiter.reset_count();
        let udp = &*self.workers[0].udp;
        let table = self.table.load();
        let soonest = table.peers().filter_map(|peer| peer.tick(&self.context, udp)).min();
        soonest.unwrap_or(LONGEST_TICK)
    }

    pub async fn run_timers(&self) -> ! {
        loop {
            let _ = tokio::time::timeout(self.tick(), self.context.wake_timers.notified()).await;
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
    batch: GroBatch,
    forwarded: GsoQueue,
}

impl Worker {
    pub fn on_tun_readable(&mut self) {
        let Plane { context, table, workers, .. } = &*self.plane;
        self.outbound.forward(context, &table.load(), &workers[self.number]);
    }

    pub fn on_udp_readable(&mut self) {
        let Plane { context, table, workers, .. } = &*self.plane;
        let io = &workers[self.number];
        let table = &table.load();
        let mut ingress =
            Ingress { context, table, io, now: context.now(), batch: &mut self.batch };
        let mut forwarding = Forwarding::new(&*io.udp, &context.drops, &mut self.forwarded);
        let mut handled = 0;
        let mut more = true;
        while more && handled < TURN {
            more = io.udp.receive(&mut self.datagrams, &mut |from, datagram| {
                handled += 1;
                ingress.on_udp(&mut forwarding, from, datagram);
            });
        }
        forwarding.flush();
        self.batch.deliver(&*io.tun);
    }
}

/// The packets that arrive over one connection between a node and a hub.
#[derive(Default)]
pub struct Inbound(GroBatch);

impl Inbound {
    /// Takes a packet that a hub relayed from `source`. Call [`Self::flush`] after a batch.
    pub fn relayed(&mut self, plane: &Plane, source: Ipv4Addr, datagram: &[u8]) {
        let mut ingress = Ingress {
            context: &plane.context,
            table: &plane.table.load(),
            io: &plane.workers[0],
            now: plane.now(),
            batch: &mut self.0,
        };
        ingress.on_relayed(Arrival::Relay, source, datagram);
    }

    pub fn flush(&mut self, plane: &Plane) {
        self.0.deliver(&*plane.workers[0].tun);
    }
}
