//! The hub's own end of the overlay: its TUN device, through which it forwards to its networks.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use host::tunnel::HubForwarding;
use mesh::map::{Member, Network};
use model::{Result, paths};
use overlay::enrolment::PrivateKey;
use overlay::lock;
use overlay::plane::{self, Inbound, PeerConfig, Plane, Relay, Stun};

use crate::relay::{LocalTunnel, PacketSink, PeerRegistry};

const MAX_WORKERS: usize = 8;
const FORWARDING_INTERVAL: Duration = Duration::from_secs(2);

pub struct Tunnel {
    pub plane: Arc<Plane>,
    address: Ipv4Addr,
    forwarding: Mutex<HubForwarding>,
    spare_buffers: SpareBuffers,
}

/// Each takes megabytes, so a connection has one only for the length of a batch.
type SpareBuffers = Arc<Mutex<Vec<Inbound>>>;

impl Tunnel {
    /// One socket for each worker.
    pub fn bind(port: u16) -> Result<Vec<UdpSocket>> {
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        (0..workers).map(|_| plane::bind(port)).collect()
    }

    /// Fails if the overlay would hide a network that this machine is on.
    pub fn preflight(network: &Network) -> Result<()> {
        host::tunnel::check_ranges(|local, on_link| network.overlap(local, on_link))
    }

    pub async fn start(
        sockets: Vec<UdpSocket>,
        key: &PrivateKey,
        own: &Member,
        network: &Network,
    ) -> Result<Self> {
        let address = own.address;
        host::tunnel::prepare_hub(address, &network.cidrs, &network.gateway_networks, mesh::MTU)
            .await?;
        let plane = plane::start(
            paths::HUB_INTERFACE,
            sockets,
            key,
            own.clone(),
            network.clone(),
            Stun::Server,
        )?;
        let mut forwarding = HubForwarding::new(network.cidrs.clone())?;
        forwarding.apply()?;
        Ok(Self {
            plane,
            address,
            forwarding: Mutex::new(forwarding),
            spare_buffers: Arc::default(),
        })
    }

    /// No notification tells of all that the forwarding depends on.
    pub async fn keep_forwarding(&self) -> ! {
        let mut last = Ok(());
        loop {
            tokio::time::sleep(FORWARDING_INTERVAL).await;
            let applied = lock(&self.forwarding).apply();
            if let Err(problem) = &applied
                && applied != last
            {
                tracing::warn!("{}", problem.one_line());
            }
            last = applied;
        }
    }

    pub fn stop_forwarding(&self) -> Result<()> {
        lock(&self.forwarding).remove()
    }

    /// Every node keeps its tunnel.
    pub async fn set_network(&self, network: Network) -> Result<()> {
        let Network { cidrs, gateway_networks } = &network;
        host::tunnel::prepare_hub(self.address, cidrs, gateway_networks, mesh::MTU).await?;
        lock(&self.forwarding).set_cidrs(cidrs)?;
        self.plane.set_network(network);
        Ok(())
    }

    pub fn set_peers(&self, registry: &PeerRegistry) {
        let entries = registry.peers().into_iter().map(|(peer, outbox)| PeerConfig {
            member: peer.member,
            endpoints: peer.candidates.endpoints,
            features: peer.candidates.features,
            relay: outbox.map(|outbox| Relay { outbox, label: self.address, udp: None }),
        });
        self.plane.set_peers(entries.collect());
    }
}

impl LocalTunnel for Tunnel {
    fn sink(&self) -> Box<dyn PacketSink> {
        let spare_buffers = self.spare_buffers.clone();
        Box::new(TunnelSink { plane: self.plane.clone(), spare_buffers, inbound: None })
    }
}

struct TunnelSink {
    plane: Arc<Plane>,
    spare_buffers: SpareBuffers,
    inbound: Option<Inbound>,
}

impl PacketSink for TunnelSink {
    fn push(&mut self, source: Ipv4Addr, payload: &[u8]) {
        let spare = || lock(&self.spare_buffers).pop().unwrap_or_default();
        self.inbound.get_or_insert_with(spare).relayed(&self.plane, source, payload);
    }

    fn flush(&mut self) {
        let Some(mut inbound) = self.inbound.take() else { return };
        inbound.flush(&self.plane);
        let mut spare_buffers = lock(&self.spare_buffers);
        if spare_buffers.len() < MAX_WORKERS {
            spare_buffers.push(inbound);
        }
    }
}
