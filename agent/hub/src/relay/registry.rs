//! Who is enrolled and who is connected to this replica. It tells each node of every change.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::overlay_peers::PeerSpec;
use mesh::frame::{MAX_SURVEYED, Message, Sighting};
use mesh::map::{Candidates, ListedHub, MAX_HUBS, MapEntry, Member, Role};
use mesh::path::Time;
use mesh::publisher::{Audience, Publisher};
use model::Digest;
use model::config::hub_address;
use overlay::lock;
use overlay::outbox::Outbox;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::broadcast::{Broadcast, Relayed};
use crate::control::{PeerConnections, ProbeHistory};

/// The longest DNS name, with a port.
const MAX_ADDRESS: usize = 260;

#[derive(Default)]
pub struct PeerRegistry {
    /// It also puts the changes to `broadcast` in order. A relayed packet takes it only if its sender
    /// has just attached, or if its recipient is not attached.
    state: Mutex<RegistryState>,
    broadcast: Broadcast,
    last_activity: LastActivity,
    changed: watch::Sender<()>,
}

#[derive(Default)]
struct RegistryState {
    nodes: BTreeMap<String, EnrolledNode>,
    publisher: Publisher,
    /// The records that exclude a machine, by its name or by its key.
    tombstones: BTreeMap<String, PeerSpec>,
    /// The address that each enrolled hub advertises.
    hubs: BTreeMap<String, Option<String>>,
    /// The holder of the gateway's Lease, while that is known.
    gateway: Option<String>,
}

struct EnrolledNode {
    peer: MapEntry,
    tls_key: Option<Digest>,
    /// The peers that it was asked about on its present connection, and what it has answered.
    surveyed: BTreeMap<Ipv4Addr, Option<ProbeHistory>>,
}

/// What a node has said with [`Message::Resume`], or by leaving that out.
#[derive(Clone, Copy, Default)]
pub(super) struct Resumption {
    pub audience: Audience,
    pub unchanged: bool,
}

/// An instant that every connection sets with no lock.
struct LastActivity {
    epoch: Instant,
    /// Since `epoch`, or [`Self::NEVER`].
    millis: AtomicU64,
}

impl LastActivity {
    const NEVER: u64 = u64::MAX;
}

impl Default for LastActivity {
    fn default() -> Self {
        Self { epoch: Instant::now(), millis: AtomicU64::new(Self::NEVER) }
    }
}

impl PeerConnections for PeerRegistry {
    fn apply_record(&self, name: &str, record: Option<&PeerSpec>) {
        let mut state = lock(&self.state);
        match record.filter(|record| record.revoked || record.retired_key.is_some()) {
            Some(record) => state.tombstones.insert(name.to_owned(), record.clone()),
            None => state.tombstones.remove(name),
        };
        self.note_hub(&mut state, name, record);
        let member = record
            .and_then(|record| record.member(name))
            .filter(|member| member.role == Role::Node);
        let tls_key = record.and_then(|record| record.tls_key.clone());
        let is_unchanged = state.nodes.get(name).is_some_and(|node| {
            Some(&node.peer.member) == member.as_ref() && node.tls_key == tls_key
        });
        if !is_unchanged {
            self.remove_node(&mut state, name);
            if let Some(member) = member {
                // After a new list, this record may come before the removal of the last holder's.
                if let Some(last) = state.publisher.member_at(member.address).cloned() {
                    self.remove_node(&mut state, &last.name);
                }
                self.broadcast.publish(state.publisher.add(member.clone()));
                let peer = MapEntry { member, candidates: Candidates::default(), online: false };
                let surveyed = BTreeMap::new();
                state.nodes.insert(name.to_owned(), EnrolledNode { peer, tls_key, surveyed });
            }
        }
        self.changed.send_replace(());
    }

    fn is_connected(&self, name: &str) -> bool {
        lock(&self.state).nodes.get(name).is_some_and(|node| node.peer.online)
    }

    fn survey(&self, witness: &str, subjects: &[&str]) {
        let mut state = lock(&self.state);
        let addresses = Vec::from_iter(subjects.iter().filter_map(|name| state.address_of(name)));
        let Some(node) = state.nodes.get_mut(witness) else { return };
        let Some(outbox) = self.broadcast.outbox(node.peer.member.address) else { return };
        for &address in &addresses {
            node.surveyed.entry(address).or_default();
        }
        for peers in addresses.chunks(MAX_SURVEYED) {
            outbox.send(Message::Survey { peers: peers.to_vec() });
        }
    }

    fn probe_history(&self, witness: &str, subject: &str) -> Option<ProbeHistory> {
        let state = lock(&self.state);
        *state.nodes.get(witness)?.surveyed.get(&state.address_of(subject)?)?
    }
}

impl PeerRegistry {
    /// The source is the sender's connection's, so no node can relay under another's address.
    pub fn relay(&self, source: Ipv4Addr, destination: Ipv4Addr, payload: &[u8]) -> Relayed {
        let relayed = self.broadcast.relay(source, destination, payload);
        if relayed == Relayed::NoPeer && lock(&self.state).publisher.end_grace(destination) {
            self.changed.send_replace(());
        }
        relayed
    }

    /// Tells `destination` that `source` is online, ahead of the next batch. Says whether any node
    /// has yet to be told.
    pub(super) fn introduce(&self, source: Ipv4Addr, destination: Ipv4Addr) -> bool {
        let publisher = &lock(&self.state).publisher;
        let is_arriving = publisher.is_arriving(source);
        if is_arriving {
            self.broadcast.send_to(destination, |to| publisher.introduction(source, to));
        }
        is_arriving
    }

    /// Sends an attached node what `answer` makes of the map as it is now.
    pub(super) fn answer(
        &self,
        member: &Member,
        outbox: &Arc<Outbox>,
        answer: impl FnOnce(&mut Publisher) -> Vec<u8>,
    ) {
        let mut state = lock(&self.state);
        if self.broadcast.is_subscribed(member.address, outbox) {
            self.broadcast.send_to(member.address, |_| answer(&mut state.publisher));
        }
    }

    /// An attached node has sent something.
    pub fn note_activity(&self) {
        let LastActivity { epoch, millis } = &self.last_activity;
        millis.store(epoch.elapsed().as_millis() as u64, Ordering::Relaxed);
    }

    /// `None` if no node has been attached yet.
    pub fn idle_time(&self) -> Option<Duration> {
        let LastActivity { epoch, millis } = &self.last_activity;
        match millis.load(Ordering::Relaxed) {
            LastActivity::NEVER => None,
            millis => Some(epoch.elapsed().saturating_sub(Duration::from_millis(millis))),
        }
    }

    pub fn set_gateway(&self, name: Option<&str>) {
        let mut state = lock(&self.state);
        if state.gateway.as_deref() != name {
            state.gateway = name.map(str::to_owned);
            if let Some(name) = name {
                self.broadcast.publish_now(&Message::Gateway { name: name.into() }.encoded());
            }
        }
    }

    pub(super) fn hubs(&self) -> Vec<ListedHub> {
        lock(&self.state).listed_hubs()
    }

    pub fn enrolled_count(&self) -> usize {
        lock(&self.state).nodes.len()
    }

    pub fn connected_names(&self) -> Vec<String> {
        let state = lock(&self.state);
        let connected = state.nodes.iter().filter(|(_, node)| node.peer.online);
        connected.map(|(name, _)| name.clone()).collect()
    }

    /// Each enrolled node, with its connection if it is attached.
    pub fn peers(&self) -> Vec<(MapEntry, Option<Arc<Outbox>>)> {
        let with_outbox = |node: &EnrolledNode| {
            (node.peer.clone(), self.broadcast.outbox(node.peer.member.address))
        };
        lock(&self.state).nodes.values().map(with_outbox).collect()
    }

    /// The node that holds this certificate, or why it is refused.
    pub(super) fn authorize(&self, name: &str, tls_key: &Digest) -> Result<Member, String> {
        let state = lock(&self.state);
        match state.nodes.get(name) {
            Some(node) if node.tls_key.as_ref() == Some(tls_key) => Ok(node.peer.member.clone()),
            _ => Err(state.refusal(name)),
        }
    }

    pub(super) async fn until_authorized(&self, name: &str, tls_key: &Digest) {
        let mut changes = self.changed.subscribe();
        while self.authorize(name, tls_key).is_err() && changes.changed().await.is_ok() {}
    }

    pub(super) fn excludes(&self, name: &str, tls_key: &Digest) -> bool {
        let state = lock(&self.state);
        state.tombstones.get(name).is_some_and(|record| record.exclusion(tls_key).is_some())
    }

    /// Attaches the connection if it is new, which ends the node's earlier one, and announces it.
    pub(super) fn announce(
        &self,
        member: &Member,
        outbox: &Arc<Outbox>,
        candidates: Candidates,
        Resumption { audience, unchanged }: Resumption,
    ) {
        let state = &mut *lock(&self.state);
        let node = match state.nodes.get_mut(&member.name) {
            Some(node) if node.peer.member == *member && !outbox.is_closed() => node,
            _ => return outbox.close(),
        };
        node.peer =
            MapEntry { member: member.clone(), candidates: candidates.clone(), online: true };
        self.broadcast.publish(state.publisher.arrive(member.clone(), candidates, unchanged));
        if !self.broadcast.is_subscribed(member.address, outbox) {
            node.surveyed.clear();
            // The map goes first, since packets may follow as soon as the node is subscribed.
            state.send_map(member, outbox, audience);
            if let Some(earlier) =
                self.broadcast.subscribe(member.address, outbox.clone(), audience)
            {
                earlier.close();
            }
        }
        self.changed.send_replace(());
    }

    /// Takes only what the node was asked for.
    pub(super) fn note_sightings(&self, member: &Member, sightings: BTreeMap<Ipv4Addr, Sighting>) {
        let mut state = lock(&self.state);
        let Some(node) = state.nodes.get_mut(&member.name) else { return };
        for (address, sighting) in sightings {
            if let Some(history) = node.surveyed.get_mut(&address) {
                *history = Some(ProbeHistory::after(*history, sighting));
            }
        }
    }

    pub(super) fn detach(&self, member: &Member, outbox: &Arc<Outbox>) {
        let mut state = lock(&self.state);
        if !self.broadcast.is_subscribed(member.address, outbox) {
            return;
        }
        self.broadcast.unsubscribe(member.address);
        if let Some(node) = state.nodes.get_mut(&member.name) {
            node.peer.online = false;
            node.surveyed.clear();
        }
        state.publisher.depart(member.address, self.now());
        self.changed.send_replace(());
    }

    /// Sends the changes to the nodes in batches. `after_flush` is called after each.
    pub async fn broadcast_changes(&self, after_flush: impl Fn()) {
        let mut changes = self.changed.subscribe();
        loop {
            self.publish_batch();
            self.broadcast.flush();
            after_flush();
            sleep(self.broadcast.batch_time()).await;
            let due = lock(&self.state).publisher.next_departure();
            let wait = due.map_or(Duration::MAX, |due| due.saturating_sub(self.now()));
            let _ = timeout(wait, changes.changed()).await;
        }
    }

    fn publish_batch(&self) {
        let mut state = lock(&self.state);
        for (audience, frames) in state.publisher.batch(self.now()).into_iter().flatten() {
            self.broadcast.publish_to(audience, &frames);
        }
    }

    fn now(&self) -> Time {
        self.last_activity.epoch.elapsed()
    }

    fn note_hub(&self, state: &mut RegistryState, name: &str, record: Option<&PeerSpec>) {
        let has_changed = match record.filter(|hub| hub.role == Role::Hub && hub.is_enrolled()) {
            Some(hub) => {
                let address = hub.advertise.as_deref().filter(|text| text.len() <= MAX_ADDRESS);
                let address = address.and_then(|text| hub_address(text).ok());
                state.hubs.insert(name.to_owned(), address.clone()) != Some(address)
            }
            None => state.hubs.remove(name).is_some(),
        };
        if has_changed {
            self.broadcast.publish(&Message::Hubs { hubs: state.listed_hubs() }.encoded());
        }
    }

    fn remove_node(&self, state: &mut RegistryState, name: &str) {
        let Some(node) = state.nodes.remove(name) else { return };
        let address = node.peer.member.address;
        if let Some(outbox) = self.broadcast.unsubscribe(address) {
            outbox.send(Message::Refused { reason: state.refusal(name), exclusion: None });
            outbox.close();
        }
        self.broadcast.publish_now(&state.publisher.remove(address));
    }
}

impl RegistryState {
    fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        Some(self.nodes.get(name)?.peer.member.address)
    }

    fn listed_hubs(&self) -> Vec<ListedHub> {
        let hubs = self.hubs.clone().into_iter().take(MAX_HUBS);
        hubs.map(|(name, address)| ListedHub { name, address }).collect()
    }

    fn send_map(&mut self, recipient: &Member, outbox: &Outbox, audience: Audience) {
        let gateway = self.gateway.clone().map(|name| Message::Gateway { name });
        let others = gateway.into_iter().chain([Message::Hubs { hubs: self.listed_hubs() }]);
        let others = Vec::from_iter(others.flat_map(Message::encoded));
        outbox.send_encoded(&self.publisher.opening(recipient.address, audience, &others));
    }

    fn refusal(&self, name: &str) -> String {
        if self.tombstones.get(name).is_some_and(|record| record.revoked) {
            format!("{name} is revoked")
        } else {
            format!("{name} is not enrolled with these keys")
        }
    }
}
