//! The nodes of a site tell each other which of their pods listen, through the tunnel. A node that
//! connects is sent one line of JSON.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::join_all;
use model::autonomy::REPORT_PORT;
use model::{Problem, paths};
use overlay::control::{self, Request};
use overlay::lines;
use service_proxy::reach::{Contact, Reach, Report};
use service_proxy::site::{self, Distance};
use tokio::io::BufReader;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::node::own_networks;
use super::shared::Shared;

const ROUND: Duration = Duration::from_secs(1);
/// One lost packet does not take a node's pods away.
const REPORT_HOLDS_FOR: Duration = Duration::from_secs(3);
const MAX_REPORT_BYTES: usize = 1 << 20;

fn listen(address: Ipv4Addr) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind_device(Some(paths::INTERFACE.as_bytes()))?;
    socket.bind((address, REPORT_PORT).into())?;
    socket.listen(128)
}

/// Also while this node reaches the API server, since another may not.
pub async fn answer_peers(shared: &Shared<'_>) -> ! {
    let listener = loop {
        let opened = listen(shared.node.address()).map_err(|error| {
            let what = format!("cannot listen for the site's nodes on port {REPORT_PORT}");
            Problem::new(what, error.to_string(), "Stop what uses that port.")
        });
        match shared.report("reports", opened) {
            Some(listener) => break listener,
            None => sleep(ROUND).await,
        }
    };
    loop {
        let Ok((mut stream, caller)) = listener.accept().await else {
            sleep(ROUND).await;
            continue;
        };
        if shared.peers().iter().any(|peer| caller.ip() == peer.address) {
            let report = shared.pods.report().await;
            let _ = timeout(ROUND, lines::write(&mut stream, Some(&report))).await;
        }
    }
}

async fn ask(peer: Ipv4Addr) -> Option<(Ipv4Addr, Report)> {
    let exchange = async {
        let mut stream = BufReader::new(TcpStream::connect((peer, REPORT_PORT)).await?);
        lines::read(&mut stream, MAX_REPORT_BYTES).await
    };
    Some((peer, timeout(ROUND, exchange).await.ok()?.ok()??))
}

/// Whether a hub is connected, and the peers that it has online or to which a direct path answers.
async fn tunnels() -> (bool, BTreeMap<Ipv4Addr, Contact>) {
    let status = control::ask::<control::Status>(paths::OVERLAY_SOCKET, &Request::Status, "");
    let Ok(Ok(status)) = timeout(REPORT_HOLDS_FOR, status).await else {
        return (false, BTreeMap::new());
    };
    let reached = status.peers.iter().filter(|peer| peer.online || peer.endpoint.is_some());
    let contacts = reached
        .map(|peer| (peer.address, if peer.online { Contact::Online } else { Contact::Tunnel }));
    (status.hubs.iter().any(|hub| hub.connected), contacts.collect())
}

/// Asking a peer also makes the overlay probe its path, which is all that is learnt of one without
/// autonomy. While a hub is connected it knows who is there, and only the site is asked.
pub async fn follow_reach(shared: &Shared<'_>, reach: &watch::Sender<Option<Reach>>) -> ! {
    let node = &shared.node;
    let mut reports: BTreeMap<Ipv4Addr, (Instant, Report)> = BTreeMap::new();
    let mut had_hub = false;
    loop {
        let began = Instant::now();
        let peers = shared.peers();
        let nearest = (shared.known.borrow().catalog.as_ref())
            .map(|catalog| site::nearest(catalog, &node.enrolment.member.name, &peers));
        let asked = (nearest.into_iter().flatten())
            .filter(|(distance, _)| !had_hub || *distance != Distance::Elsewhere);
        let answers = join_all(asked.map(|(_, peer)| ask(peer.address))).await;
        reports.retain(|_, (at, _)| at.elapsed() < REPORT_HOLDS_FOR);
        reports.extend(answers.into_iter().flatten().map(|(peer, it)| (peer, (began, it))));
        let ((has_hub, tunnels), own) = tokio::join!(tunnels(), shared.pods.report());
        had_hub = has_hub;

        let mut contacts = BTreeMap::new();
        for peer in peers.iter() {
            let contact = match (reports.get(&peer.address), tunnels.get(&peer.address)) {
                (Some((_, report)), _) => Contact::Reported(report.clone()),
                (None, Some(contact)) => contact.clone(),
                (None, None) => continue,
            };
            contacts.extend(peer.blocks().map(|block| (block, contact.clone())));
        }
        contacts.extend(node.blocks().into_iter().map(|it| (it, Contact::Reported(own.clone()))));
        let found = Some(Reach {
            own: node.blocks(),
            contacts,
            overlay_cidrs: node.enrolment.network.cidrs.clone(),
            gateway_networks: node.enrolment.network.gateway_networks.clone(),
            lans: own_networks(),
            has_hub,
        });
        if *reach.borrow() != found {
            reach.send_replace(found);
        }
        sleep_until(began + ROUND).await;
    }
}
