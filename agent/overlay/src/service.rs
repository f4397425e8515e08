//! `nodegraft-overlay.service`. It has no privilege: systemd hands it the enrolment on standard
//! input and its sockets as descriptors, and root has made the interface.

use std::cell::RefCell;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use listenfd::ListenFd;
use mesh::frame::Message;
use model::{Problem, Result, paths};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::control;
use crate::enrolment::{self, Enrolment};
use crate::locator::{self, Location};
use crate::peers::{self, Hub, Map};
use crate::plane::{Plane, Stun};

pub(crate) struct Service {
    pub enrolment: Enrolment,
    pub plane: Arc<Plane>,
    pub hubs: RefCell<Vec<Hub>>,
    /// The hub that was last said to hold the VPC's routes.
    pub gateway: RefCell<Option<String>>,
    pub map: watch::Sender<Map>,
    /// Its receivers also hear of a look that found nothing new.
    pub location: watch::Sender<Location>,
    pub relocate: Notify,
    port: u16,
}

/// `ready` is called once packets flow. It does not wait for a hub.
pub async fn run(ready: impl FnOnce()) -> Result<()> {
    let misused = |cause: &str| {
        Problem::new(
            "cannot run the overlay",
            cause,
            "Start it with `systemctl start nodegraft-overlay`.",
        )
    };
    let enrolment: Option<Enrolment> = serde_json::from_reader(std::io::stdin().take(1 << 20)).ok();
    let enrolment = enrolment.filter(|enrolment| enrolment.format <= enrolment::FORMAT);
    let enrolment =
        enrolment.ok_or_else(|| misused("standard input holds no enrolment that it can read"))?;
    let (mut passed, mut sockets, mut listener) = (ListenFd::from_env(), Vec::new(), None);
    for at in 0..passed.len() {
        match passed.take_udp_socket(at) {
            Ok(socket) => sockets.extend(socket),
            Err(_) => listener = passed.take_unix_listener(at).ok().flatten(),
        }
    }
    let port =
        sockets.first().and_then(|socket| socket.local_addr().ok()).map(|address| address.port());
    let (port, listener) =
        port.zip(listener).ok_or_else(|| misused("systemd has passed it no sockets"))?;

    let (sender, answers) = mpsc::channel(16);
    let (member, network) = (enrolment.member.clone(), enrolment.network.clone());
    let plane = Plane::start(
        paths::INTERFACE,
        sockets,
        &enrolment.keys.wireguard,
        member,
        network,
        Stun::Ask(sender),
    )?;
    let hubs = enrolment.hubs.iter().map(|address| Hub {
        address: address.clone(),
        session: None,
        failure: None,
    });
    let local = locator::local_endpoints(&enrolment.network, port);
    let service = Service {
        hubs: RefCell::new(hubs.collect()),
        gateway: RefCell::default(),
        map: watch::Sender::new(peers::load()),
        location: watch::Sender::new(Location { local, ..Location::default() }),
        relocate: Notify::new(),
        enrolment,
        plane,
        port,
    };
    service.publish();
    tracing::info!(
        "the overlay is up at {}, with {} saved peers",
        service.enrolment.member.address,
        service.map.borrow().len()
    );
    ready();
    tokio::select! {
        _ = join_all((0..service.enrolment.hubs.len()).map(|number| service.stay_connected(number))) => Ok(()),
        never = service.plane.keep_time() => never,
        () = service.locate(answers) => Ok(()),
        () = service.save_map() => Ok(()),
        result = control::serve(listener, |request| service.answer(request)) => result,
    }
}

impl Service {
    /// Hands the merged map to the data plane.
    pub fn publish(&self) {
        let hubs = self.hubs.borrow();
        let merged = peers::merge(&hubs, &self.map.borrow());
        self.plane.set_peers(peers::entries(&hubs, &merged));
        self.map.send_if_modified(|map| std::mem::replace(map, merged) != *map);
    }

    async fn save_map(&self) {
        let mut changes = self.map.subscribe();
        loop {
            let map = changes.borrow_and_update().clone();
            if let Err(problem) = artifacts::blocking(move || peers::save(&map)).await {
                tracing::warn!("{}", problem.one_line());
            }
            // Changes come in bursts.
            sleep(Duration::from_millis(500)).await;
            let _ = changes.changed().await;
        }
    }

    async fn locate(&self, mut answers: mpsc::Receiver<(mesh::stun::Id, std::net::SocketAddr)>) {
        loop {
            let before = self.location.borrow().clone();
            let local = locator::local_endpoints(&self.enrolment.network, self.port);
            let server = self.hubs.borrow().iter().find_map(|hub| hub.session.as_ref()?.udp);
            let early = |public| {
                self.move_to(
                    Location { local: local.clone(), public: Some(public), nat: before.nat },
                    false,
                )
            };
            let (public, nat) = match server {
                Some(server) => {
                    locator::ask(&self.plane, &mut answers, server, &local, early).await
                }
                None => (before.public, before.nat),
            };
            if local != before.local {
                self.publish();
            }
            self.move_to(Location { local, public, nat }, true);
            // Asking also keeps the NAT's mapping open.
            let pause = Duration::from_secs(if self.plane.is_active() { 5 } else { 20 });
            let _ = timeout(pause, self.relocate.notified()).await;
        }
    }

    fn move_to(&self, location: Location, finished: bool) {
        self.location.send_if_modified(|known| {
            if known.candidates() != location.candidates() {
                let hubs = self.hubs.borrow();
                let sessions = hubs.iter().filter_map(|hub| hub.session.as_ref());
                sessions.for_each(|session| {
                    session.outbox.send(Message::Endpoints(location.candidates()))
                });
            }
            *known = location;
            finished
        });
    }
}
