//! `hub run`: starts one replica and keeps its parts going. Once it is up, it relays and forwards
//! whether or not the API server is there.

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use artifacts::files::{self, Explain};
use artifacts::store;
use host::metrics::{self, Page};
use mesh::map::{Network, Role};
use model::config::HubConfig;
use model::health::Check;
use model::{Problem, Result, paths};
use overlay::control::{self, Request};
use overlay::drops::Reason;
use overlay::enrolment::PrivateKey;
use overlay::plane::{self, Plane, Stun};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::account::Account;
use crate::authority::Authority;
use crate::ca_secret::CaSecret;
use crate::claims::Claims;
use crate::election::Contender;
use crate::enrol::Registrar;
use crate::gateway::Gateway;
use crate::keeper::Keeper;
use crate::listener::{self, Listener};
use crate::passage::Passage;
use crate::records;
use crate::routes::Routes;
use crate::storage::Disk;
use crate::switchboard::Switchboard;
use crate::{check, revoked, tidy};
use cluster::overlay_peers::Records;

const KEY_FILE: &str = "/var/lib/nodegraft-hub/key.json";
/// For the checks that a hub can start without.
const CHECKS: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub address: std::net::Ipv4Addr,
    /// It holds the Lease, and keeps the VPC's routes pointed at itself.
    pub gateway: bool,
    pub connected: Vec<String>,
    pub dropped: BTreeMap<String, u64>,
}

/// `ready` is called once nodes can connect.
pub async fn run(config: HubConfig, ready: impl FnOnce()) -> Result<()> {
    // The TCP port goes first: UDP ports are shared, and would not show that a hub is running.
    let tcp = listener::bind(config.tcp_port).await?;
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let sockets = (0..workers).map(|_| plane::bind(config.udp_port)).collect::<Result<_>>()?;
    let second_stun = plane::bind(config.udp_port + 1)?;
    let network =
        Network { ranges: config.ranges(), gateway_networks: config.gateway_networks.clone() };
    host::tunnel::check_ranges(|local, on_link| network.clash(local, on_link))?;

    let name = format!("hub.{}", host::detect::description().hostname.to_lowercase());
    let account = Account::of(&config)?;
    let (login, checks) = check::in_cluster(&config, account.as_ref()).await;
    let login = login?;
    log_failures(checks);
    let (records, claims, key) =
        (Records::new(login.client.clone()), Claims::new(login.client.clone()), own_key(&name)?);
    let disk = Disk::of(&login).await?;
    let board = Arc::new(Switchboard::default());
    let keeper =
        Keeper::start(&name, &records, &claims, &board, config.quarantine, disk.clone()).await?;
    let ca_secret = CaSecret::new(login.client.clone(), disk.clone());
    let has_replicas = board.hub_names().iter().any(|hub| *hub != name);
    let ca = ca_secret
        .obtain(async || Ok(has_replicas || records::has_overlay_nodes(&records).await?))
        .await?;
    let authority = Authority::new(&ca, config.certificate_lifetime)?;
    let authority = authority.server().map(|_| Arc::new(authority))?;
    ca_secret.keep_copy(&ca);
    let pools = crate::pools::Pools::new(&records);
    let registrar = Registrar {
        config: &config,
        records: &records,
        claims: &claims,
        pools: &pools,
        authority: &authority,
        keeper: &keeper,
    };
    let own = registrar.enter(&name, Role::Hub, key.public()?, None, false).await?;
    let routing = account.as_deref().filter(|_| !config.route_tables.is_empty());
    if let Some(account) = routing {
        records::note_interface(&records, &name, account.interface().await?).await?;
    }
    let checks = timeout(CHECKS, check::in_account(&config, account.as_deref(), Some(&records)));
    log_failures(checks.await.unwrap_or_default());
    let gateway =
        routing.map(|account| Gateway::new(&name, Routes { account, config: &config }, &board));
    keeper.refresh().await?;

    host::tunnel::prepare_hub(own.address, &network.ranges, &network.gateway_networks, mesh::MTU)
        .await?;
    let plane = Plane::start(
        paths::HUB_INTERFACE,
        sockets,
        &key,
        own.clone(),
        network.clone(),
        Stun::Answer,
    )?;
    let listener = Listener {
        authority: authority.clone(),
        passage: Passage::to(&login.endpoint, login.proxy.clone()).filter(|_| config.passthrough),
        board: board.clone(),
        plane: plane.clone(),
        own: own.clone(),
        udp_port: config.udp_port,
        door: Default::default(),
        records: records.clone(),
        lookups: Default::default(),
        network,
    };
    let commands = command_socket()?;
    let status = async |request| match request {
        Request::Status => {
            let connected =
                board.names().into_iter().filter(|name| board.is_connected(name)).collect();
            Ok(serde_json::json!(Status {
                name: name.clone(),
                address: own.address,
                gateway: gateway.as_ref().is_some_and(Gateway::leads),
                connected,
                dropped: plane.drops.by_name()
            }))
        }
        _ => Err(Problem::new(
            "the hub does not know this request",
            "it is one for a node",
            "Run it on a node.",
        )),
    };
    let figures = async || {
        let (names, mut page) = (board.names(), Page::default());
        let connected = names.iter().filter(|name| board.is_connected(name)).count();
        let nodes = [("enrolled", names.len()), ("connected", connected)];
        page.labelled("hub_nodes", "The nodes that this replica knows.", "state", nodes);
        let leads = gateway.as_ref().is_some_and(Gateway::leads);
        let roles = [("gateway", u8::from(leads)), ("standby", u8::from(!leads))];
        page.labelled("hub_role", "Whether this replica holds the VPC's routes.", "role", roles);
        page.traffic("hub_bytes_total", paths::HUB_INTERFACE);
        let dropped = plane.drops.by_name();
        page.labelled("hub_dropped_total", "Packets and connections dropped.", "reason", dropped);
        page
    };
    let spread_changes = async {
        let mut changes = board.changed.subscribe();
        loop {
            let pause = board.flush();
            plane.set_peers(board.entries(own.address));
            sleep(pause).await;
            // The machine's own addresses, which stay closed to the overlay, may change too.
            let _ = timeout(Duration::from_secs(10), changes.changed()).await;
        }
    };
    let stop = host::signals::stop_requested()?;
    let until_stopped = async {
        match &gateway {
            Some(gateway) => gateway.serve(Contender::new(login.client.clone(), &name), stop).await,
            None => stop.await,
        }
    };
    tracing::info!(
        "{name} is up at {}; nodes dial {}",
        own.address,
        config.advertise.as_deref().unwrap_or("this machine")
    );
    ready();
    tokio::select! {
        () = Arc::new(listener).serve(tcp) => {}
        () = keeper.restarting(async || registrar.serve(&board).await) => {}
        () = keeper.serve() => {}
        () = ca_secret.guard(&ca) => {}
        problem = disk.until_cluster_is_replaced() => return Err(problem),
        () = keeper.restarting(async || revoked::keep_out(&records, &board).await) => {}
        () = spread_changes => {}
        () = metrics::serve(config.metrics, figures) => {}
        () = tidy::tidy(&config, &records, &claims, &board, &keeper) => {}
        () = until_stopped => return keeper.save_now(),
        () = answer_stun(second_stun, &plane) => {}
        never = plane.keep_time() => never,
        result = control::serve(commands, status) => result?,
    }
    Err(Problem::new("the hub has stopped", "one of its parts ended", "Start it again."))
}

fn log_failures(checks: Vec<Check>) {
    for check in checks {
        check.fix.inspect(|fix| tracing::warn!("{}. {fix}", check.detail));
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    name: String,
    key: PrivateKey,
}

/// A key stays claimed by its name, so a renamed machine makes a new one.
fn own_key(name: &str) -> Result<PrivateKey> {
    let path = Path::new(KEY_FILE);
    if let Some(saved) = store::load::<Saved>(path, 1)?.filter(|saved| saved.name == name) {
        return Ok(saved.key);
    }
    let saved = Saved { name: name.to_owned(), key: PrivateKey::generate() };
    store::save(path, 1, &saved).map(|()| saved.key)
}

fn command_socket() -> Result<UnixListener> {
    let path = Path::new(paths::HUB_SOCKET);
    files::make_directory(path.parent().unwrap_or(path), 0o700)?;
    files::remove(path)?;
    UnixListener::bind(path).or_explain("listen on", path)
}

/// A second port shows a node whether its NAT keeps one public port for all destinations.
async fn answer_stun(socket: std::net::UdpSocket, plane: &Plane) {
    let Ok(socket) =
        socket.set_nonblocking(true).and_then(|()| tokio::net::UdpSocket::from_std(socket))
    else {
        return;
    };
    let mut request = [0; 512];
    loop {
        let Ok((length, from)) = socket.recv_from(&mut request).await else { continue };
        match mesh::stun::answer(&request[..length], (from.ip().to_canonical(), from.port()).into())
        {
            Some(answer) => _ = socket.try_send_to(&answer, from),
            None => plane.drops.count(Reason::Malformed),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        kit::formats::assert_kept::<super::Saved>("1/hub-key.json");
    }
}
