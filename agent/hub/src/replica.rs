//! `hub run`: starts one replica and keeps its parts going. Once it is up, it relays and forwards
//! whether or not the API server is there.

use std::net::UdpSocket;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cluster::overlay_peers::{AwsRole, HubClient};
use mesh::map::{Member, Network};
use model::config::HubConfig;
use model::health::Check;
use model::{Problem, Result};
use overlay::drops::Drops;
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::control::{Controller, STATE_DIR, records};
use crate::gateway::{Ec2Vpc, Gateway, LeaderElector, Vpc, VpcRoutes};
use crate::relay::{self, Listener, NodeService, PeerRegistry, SniPassthrough};
use crate::status::{self, ReplicaStatus};
use crate::tunnel::Tunnel;
use crate::{check, key_file};

/// For the checks that a hub can start without.
const OPTIONAL_CHECKS_TIMEOUT: Duration = Duration::from_secs(15);

/// `ready` is called once nodes can connect.
pub async fn run(config: HubConfig, ready: impl FnOnce()) -> Result<()> {
    // The TCP port goes first: UDP ports are shared, and would not show that a hub is running.
    let tcp = relay::bind(config.tcp_port).await?;
    let udp = Tunnel::bind(config.udp_port)?;
    let stun = overlay::plane::bind(config.udp_port + 1)?;
    Replica::start(config, udp).await?.serve(tcp, stun, ready).await
}

struct Replica {
    config: HubConfig,
    own: Member,
    network: Network,
    cluster: HubClient,
    controller: Controller,
    registry: Arc<PeerRegistry>,
    relay_drops: Arc<Drops>,
    tunnel: Arc<Tunnel>,
    gateway: Option<Gateway<Ec2Vpc>>,
}

impl Replica {
    async fn start(config: HubConfig, udp: Vec<UdpSocket>) -> Result<Self> {
        let network =
            Network { cidrs: config.cidrs(), gateway_networks: config.gateway_networks.clone() };
        Tunnel::preflight(&network)?;

        let role = AwsRole::of(&config, &host::proxy::saved())?;
        let (cluster, checks) = check::connect(&config, role.as_ref()).await;
        let cluster = cluster?;
        log_failures(checks);

        let name = format!("hub.{}", host::detect::description().hostname.to_lowercase());
        let state_dir = Path::new(STATE_DIR);
        let key = key_file::load_or_create(state_dir, &name)?;
        let registry = Arc::new(PeerRegistry::default());
        let controller =
            Controller::start(&name, &config, &cluster, state_dir, registry.clone()).await?;
        let own = controller.register_hub(key.public()?).await?;

        let vpc = role.map(|role| Ec2Vpc::new(role, config.interface.clone()));
        let routes_here = !config.route_tables.is_empty();
        if routes_here && let Some(vpc) = &vpc {
            records::note_interface(controller.records(), &name, vpc.interface().await?).await?;
        }
        let checks = check::aws_account(&config, vpc.as_ref(), Some(controller.records()));
        log_failures(timeout(OPTIONAL_CHECKS_TIMEOUT, checks).await.unwrap_or_default());
        let gateway = match vpc {
            Some(vpc) if routes_here => {
                let routes = VpcRoutes::new(vpc, &config);
                Some(Gateway::new(&name, routes, controller.peers().clone(), registry.clone()))
            }
            _ => None,
        };
        controller.resync().await?;

        let tunnel = Arc::new(Tunnel::start(udp, &key, &own, &network).await?);
        let relay_drops = Arc::default();
        Ok(Self {
            config,
            own,
            network,
            cluster,
            controller,
            registry,
            relay_drops,
            tunnel,
            gateway,
        })
    }

    async fn serve(&self, tcp: TcpListener, stun: UdpSocket, ready: impl FnOnce()) -> Result<()> {
        let status_socket = status::bind_socket()?;
        let stop = artifacts::signals::stop_requested()?;
        let answer = async |request| self.status().answer(&request);
        let metrics = async || self.status().metrics(self.registry.enrolled_count());
        let answer_checks = async || {
            let checks = async || Box::pin(check::check(&self.config)).await;
            check::answer_requests(self.controller.records(), &self.own.name, checks).await;
        };
        tracing::info!(
            "{} is up at {}; nodes dial {}",
            self.own.name,
            self.own.address,
            self.config.advertise.as_deref().unwrap_or("this machine")
        );
        ready();
        tokio::select! {
            result = self.controller.run() => result?,
            () = self.controller.keep_watching(answer_checks) => {}
            () = self.listener().serve(tcp) => {}
            result = relay::stun::serve(stun, &self.relay_drops) => result?,
            () = self.registry.broadcast_changes(|| self.tunnel.set_peers(&self.registry)) => {}
            never = self.tunnel.plane.run_timers() => never,
            result = overlay::plane::follow_local_networks(&self.tunnel.plane, |_| {}) => result?,
            () = host::metrics::serve(self.config.metrics, metrics) => {}
            result = overlay::control::serve(status_socket, answer) => result?,
            () = self.run_gateway_until(stop) => return self.controller.save_backup(),
        }
        Err(Problem::new("the hub has stopped", "one of its parts ended", "Start it again."))
    }

    fn listener(&self) -> Arc<Listener> {
        let passthrough = if self.config.passthrough {
            SniPassthrough::to(&self.cluster.endpoint, self.cluster.proxy.clone())
        } else {
            None
        };
        let nodes = NodeService {
            own: self.own.clone(),
            network: self.network.clone(),
            udp_port: self.config.udp_port,
            ca: self.controller.ca().clone(),
            records: self.controller.records().clone(),
            registry: self.registry.clone(),
            policy: self.controller.policy().clone(),
            tunnel: self.tunnel.clone(),
            drops: self.relay_drops.clone(),
            limits: Default::default(),
        };
        Arc::new(Listener::new(nodes, passthrough))
    }

    async fn run_gateway_until(&self, stop: impl Future<Output = ()>) {
        let Some(gateway) = &self.gateway else { return stop.await };
        gateway.serve(LeaderElector::new(self.cluster.client.clone(), &self.own.name), stop).await;
    }

    fn status(&self) -> ReplicaStatus {
        let mut dropped = self.tunnel.plane.drops.by_name();
        for (reason, count) in self.relay_drops.by_name() {
            *dropped.entry(reason).or_default() += count;
        }
        ReplicaStatus {
            name: self.own.name.clone(),
            address: self.own.address,
            gateway: self.gateway.as_ref().is_some_and(Gateway::is_leader),
            connected: self.registry.connected_names(),
            dropped,
        }
    }
}

fn log_failures(checks: Vec<Check>) {
    for check in checks {
        if let Some(fix) = check.fix {
            tracing::warn!("{}. {fix}", check.detail);
        }
    }
}
