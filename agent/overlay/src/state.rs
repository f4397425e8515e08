//! What the tasks of `nodegraft-overlay.service` share. They all run on one thread.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mesh::frame::{Frame, Message};
use mesh::map::{Candidates, ListedHub};
use mesh::roster::Peer;
use tokio::sync::{Notify, watch};

use crate::enrolment::Enrolment;
use crate::hub_choice;
use crate::netcheck::Reachability;
use crate::peer_map::{self, Hub, PeerMap};
use crate::plane::Plane;
use crate::survey::Surveyor;

const PONG_TIMEOUT: Duration = Duration::from_secs(2);

pub struct NodeState {
    pub enrolment: Enrolment,
    pub plane: Arc<Plane>,
    pub hubs: RefCell<Vec<Hub>>,
    pub listed_hubs: watch::Sender<Vec<ListedHub>>,
    /// A connection has come or gone, or has brought another list of hubs.
    pub hubs_changed: Notify,
    /// The hub that was last said to hold the VPC's routes.
    pub gateway: RefCell<Option<String>>,
    pub map: watch::Sender<PeerMap>,
    /// This machine's candidates as they were last sent to a hub.
    announced: RefCell<Option<Candidates>>,
    /// Its receivers hear of each finished netcheck, even one that found nothing new.
    pub reachability: watch::Sender<Reachability>,
    pub netcheck_requested: Notify,
    pub mapping_requested: Notify,
    pub mapping_checked: Notify,
    pub surveyor: Surveyor,
    /// This machine's addresses or its default route have changed.
    pub network_changed: watch::Sender<()>,
}

impl NodeState {
    pub fn new(
        enrolment: Enrolment,
        plane: Arc<Plane>,
        mut saved: PeerMap,
        listed_hubs: Vec<ListedHub>,
    ) -> Self {
        // It may have been another node's before this one enrolled again.
        saved.remove(&enrolment.member.address);
        let mut seen = BTreeSet::new();
        let unique = enrolment.hubs.iter().filter(|address| seen.insert(*address));
        let hubs = unique.map(|address| Hub::new(address, false));
        Self {
            hubs: RefCell::new(hubs.collect()),
            listed_hubs: watch::Sender::new(listed_hubs),
            hubs_changed: Notify::new(),
            gateway: RefCell::default(),
            map: watch::Sender::new(saved),
            announced: RefCell::default(),
            reachability: watch::Sender::default(),
            netcheck_requested: Notify::new(),
            mapping_requested: Notify::new(),
            mapping_checked: Notify::new(),
            surveyor: Surveyor::default(),
            network_changed: watch::Sender::default(),
            enrolment,
            plane,
        }
    }

    /// Merges the hubs' maps, and hands the result to the data plane.
    pub fn publish_map(&self) {
        let addresses = peer_map::addresses(&self.hubs.borrow(), &self.map.borrow());
        self.publish_peers(addresses);
    }

    /// The same for these peers alone.
    pub fn publish_peers(&self, addresses: BTreeSet<Ipv4Addr>) {
        let hubs = self.hubs.borrow();
        let mut configs = Vec::new();
        self.map.send_if_modified(|map| {
            let mut is_modified = false;
            for address in addresses.into_iter().filter(|&it| it != self.enrolment.member.address) {
                let merged = peer_map::merge(&hubs, address, map.get(&address));
                is_modified |= merged.as_ref() != map.get(&address);
                configs.push((address, merged.as_ref().map(|it| peer_map::peer_config(&hubs, it))));
                match merged {
                    Some(peer) => map.insert(address, peer),
                    None => map.remove(&address),
                };
            }
            is_modified
        });
        self.plane.change_peers(configs);
    }

    /// A peer as it was last heard of. A hub's map has this node too, as it has announced itself.
    pub fn known_peer(&self, address: Ipv4Addr) -> Option<Arc<Peer>> {
        let own = &self.enrolment.member;
        if address == own.address {
            return Some(Peer::new(own.clone(), self.announced.borrow().clone()?));
        }
        Some(self.map.borrow().get(&address)?.peer.clone())
    }

    /// What attaches this node to a hub.
    pub fn attachment(&self, resumes: bool) -> impl Iterator<Item = Message> {
        let candidates = self.reachability.borrow().candidates();
        let unchanged =
            self.announced.replace(Some(candidates.clone())).as_ref() == Some(&candidates);
        let resume = resumes.then_some(Message::Resume { unchanged });
        resume.into_iter().chain([Message::Endpoints(candidates)])
    }

    /// Follows the hubs' lists, and gives the addresses that are now to be dialled.
    pub fn choose_hubs(&self) -> Vec<String> {
        let listed = hub_choice::listed(&self.hubs.borrow(), &self.listed_hubs.borrow());
        hub_choice::follow(&mut self.hubs.borrow_mut(), &listed);
        self.listed_hubs.send_if_modified(|last| std::mem::replace(last, listed) != *last);
        self.publish_map();
        self.hubs.borrow().iter().map(|hub| hub.address.clone()).collect()
    }

    pub fn stun_server(&self) -> Option<SocketAddr> {
        self.hubs.borrow().iter().find_map(|hub| hub.connection.as_ref()?.udp)
    }

    /// Whether the hub of that STUN server answers a ping on its connection.
    pub async fn hub_answers(&self, server: SocketAddr) -> bool {
        let pong = {
            let hubs = self.hubs.borrow();
            let mut connections = hubs.iter().flat_map(|hub| &hub.connection);
            let Some(hub) = connections.find(|hub| hub.udp == Some(server)) else { return false };
            hub.outbox.send(Frame::Ping);
            hub.pong.clone()
        };
        tokio::time::timeout(PONG_TIMEOUT, pong.notified()).await.is_ok()
    }

    /// Tells the hubs if that changes this machine's candidates. It wakes no receiver.
    pub fn update_reachability(&self, update: impl FnOnce(&mut Reachability)) {
        self.reachability.send_if_modified(|known| {
            let before = known.candidates();
            let was_public = known.public;
            update(known);
            if was_public.zip(known.public).is_some_and(|(old, new)| old.ip() != new.ip()) {
                self.plane.on_new_public_address();
            }
            if known.candidates() != before {
                for connection in self.hubs.borrow().iter().flat_map(|hub| &hub.connection) {
                    connection.outbox.send(Message::Endpoints(known.candidates()));
                    self.announced.replace(Some(known.candidates()));
                }
            }
            false
        });
    }
}
