//! A hub's `control` and `relay`, with no TUN device and no socket.

use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use cluster::overlay_peers::HubClient;
use mesh::map::Member;
use model::Result;
use model::config::HubConfig;
use model::health::Check;
use nodegraft_hub::control::Controller;
use nodegraft_hub::relay::{Listener, LocalTunnel, NodeService, PacketSink, PeerRegistry};
use nodegraft_hub::{check, key_file};
use overlay::drops::Drops;
use overlay::lock;
use overlay::plane::Forwarder;
use tempfile::TempDir;
use tokio::io::DuplexStream;
use tokio::task::{JoinHandle, spawn_local};

use super::{FakeApi, Link};

/// A replica's machine while its hub does not run.
pub struct Stopped {
    name: String,
    pub config: HubConfig,
    pub state_dir: TempDir,
    pub endpoint: &'static str,
}

pub struct Replica {
    machine: Stopped,
    pub own: Member,
    pub link: Link,
    pub controller: Rc<Controller>,
    pub registry: Arc<PeerRegistry>,
    pub tunnel: RecordingTunnel,
    pub forwarder: Arc<Forwarder>,
    drops: Arc<Drops>,
    listener: Arc<Listener>,
    task: JoinHandle<Result<()>>,
}

type Packet = (Ipv4Addr, Vec<u8>);

#[derive(Clone, Default)]
pub struct RecordingTunnel(Arc<Mutex<Vec<Packet>>>);

impl RecordingTunnel {
    pub fn packets(&self) -> Vec<Packet> {
        lock(&self.0).clone()
    }
}

impl LocalTunnel for RecordingTunnel {
    fn sink(&self) -> Box<dyn PacketSink> {
        Box::new(self.clone())
    }
}

impl PacketSink for RecordingTunnel {
    fn push(&mut self, source: Ipv4Addr, payload: &[u8]) {
        lock(&self.0).push((source, payload.to_vec()));
    }

    fn flush(&mut self) {}
}

impl Stopped {
    pub fn new(name: &str, config: &HubConfig) -> Self {
        let state_dir = TempDir::new().unwrap();
        Self { name: name.into(), config: config.clone(), state_dir, endpoint: "https://api.test" }
    }

    pub fn wipe_disk(&mut self) {
        self.state_dir = TempDir::new().unwrap();
    }

    fn cluster(&self, link: &Link) -> HubClient {
        HubClient {
            client: link.client.clone(),
            endpoint: self.endpoint.parse().unwrap(),
            proxy: None,
        }
    }

    /// `records` or `ca-secret`.
    pub async fn check(&self, api: &FakeApi, name: &str) -> Check {
        let cluster = self.cluster(&api.hub_link());
        let checks = check::stored_state(Some(&cluster), self.state_dir.path()).await;
        checks.into_iter().find(|check| check.name == name).unwrap()
    }

    pub async fn start(self, api: &FakeApi) -> Replica {
        let Self { name, config, state_dir, .. } = &self;
        let link = api.hub_link();
        let cluster = self.cluster(&link);
        let registry = Arc::new(PeerRegistry::default());
        let key = key_file::load_or_create(state_dir.path(), name).unwrap();
        let started = Controller::start(name, config, &cluster, state_dir.path(), registry.clone());
        let controller = Rc::new(started.await.unwrap());
        let own = controller.register_hub(key.public().unwrap()).await.unwrap();
        controller.resync().await.unwrap();

        let tunnel = RecordingTunnel::default();
        let drops = Arc::new(Drops::default());
        let forwarder = Arc::new(Forwarder::default());
        let nodes = NodeService {
            own: own.clone(),
            config: controller.config().clone(),
            ca: controller.ca().clone(),
            records: controller.records().clone(),
            registry: registry.clone(),
            policy: controller.policy().clone(),
            services: controller.services().clone(),
            tunnel: Arc::new(tunnel.clone()),
            forwarder: forwarder.clone(),
            drops: drops.clone(),
            limits: Default::default(),
        };
        let listener = Arc::new(Listener::new(nodes, None));
        let task = spawn_local(run(controller.clone(), registry.clone()));
        Replica {
            machine: self,
            own,
            link,
            controller,
            registry,
            tunnel,
            forwarder,
            drops,
            listener,
            task,
        }
    }
}

async fn run(controller: Rc<Controller>, registry: Arc<PeerRegistry>) -> Result<()> {
    tokio::select! {
        result = controller.run() => result,
        () = registry.broadcast_changes(|| {}) => Ok(()),
    }
}

impl Replica {
    pub async fn start(api: &FakeApi, name: &str, config: &HubConfig) -> Self {
        Stopped::new(name, config).start(api).await
    }

    /// It gets a moment to hear of the last changes.
    pub async fn stop(self) -> Stopped {
        super::advance(1).await;
        self.task.abort();
        assert!(self.task.await.is_err_and(|error| error.is_cancelled()), "it had ended early");
        self.link.cut();
        self.controller.save_backup().unwrap();
        self.machine
    }

    pub async fn until_it_fails(self) -> model::Problem {
        self.task.await.unwrap().unwrap_err()
    }

    pub async fn check(&self, api: &FakeApi, name: &str) -> Check {
        self.machine.check(api, name).await
    }

    pub async fn reload(&self, config: HubConfig) -> Result<()> {
        self.controller.check_reloadable(&config)?;
        self.controller.reconfigure(config).await
    }

    pub fn dial(&self) -> DuplexStream {
        let (client, server) = tokio::io::duplex(1 << 16);
        self.listener.spawn_connection(server, IpAddr::from([192, 0, 2, 1]));
        client
    }

    pub fn dropped(&self, reason: &str) -> u64 {
        self.drops.by_name()[reason]
    }
}
