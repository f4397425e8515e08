//! Who is enrolled and who is connected to this replica. It tells each node of every change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mesh::frame::Message;
use mesh::map::{Candidates, Member, Peer, Role};
use model::Digest;
use overlay::lock;
use overlay::plane::{Entry, Relay};
use overlay::wire::Outbox;
use tokio::sync::watch;

use crate::audience::Audience;
use cluster::overlay_peers::PeerSpec;

#[derive(Default)]
pub struct Switchboard {
    nodes: Mutex<Nodes>,
    heard: Mutex<Option<Instant>>,
    pub changed: watch::Sender<()>,
}

#[derive(Default)]
struct Nodes {
    by_name: BTreeMap<String, Node>,
    /// The records that shut a machine out, by its name or by its key.
    excluding: BTreeMap<String, PeerSpec>,
    /// By the hub's name.
    interfaces: BTreeMap<String, Vec<String>>,
    /// The holder of the gateway's Lease, while that is known.
    gateway: Option<String>,
    audience: Audience,
}

struct Node {
    peer: Peer,
    /// `peer` as every node is sent it.
    frame: Vec<u8>,
    tls_key: Option<Digest>,
}

impl Node {
    fn publish(&mut self, audience: &mut Audience) {
        self.frame = Message::Peer(self.peer.clone()).encoded();
        audience.tell_soon(&self.frame);
    }
}

impl Nodes {
    fn drop_node(&mut self, name: &str, reason: String) {
        let Some(Node { peer, .. }) = self.by_name.remove(name) else { return };
        if let Some(outbox) = self.audience.remove(peer.member.address) {
            outbox.send(Message::Refused { reason, exclusion: None });
            outbox.close();
        }
        self.audience.tell_now(&Message::Gone { address: peer.member.address }.encoded());
    }
}

impl Switchboard {
    /// Takes a record as it now stands in the cluster, or `None` for one that is gone.
    pub fn record(&self, name: &str, record: Option<&PeerSpec>) {
        let mut nodes = lock(&self.nodes);
        let member = record
            .and_then(|record| record.member(name))
            .filter(|member| member.role == Role::Node);
        let tls_key = record.and_then(|record| record.tls_key.clone());
        let revoked = record.is_some_and(|record| record.revoked);
        match record.filter(|record| record.revoked || record.retired_key.is_some()) {
            Some(record) => nodes.excluding.insert(name.to_owned(), record.clone()),
            None => nodes.excluding.remove(name),
        };
        match record.filter(|record| record.role == Role::Hub) {
            Some(hub) => nodes.interfaces.insert(name.to_owned(), hub.interfaces.clone()),
            None => nodes.interfaces.remove(name),
        };
        let known = nodes.by_name.get(name);
        if known.map(|node| (&node.peer.member, &node.tls_key))
            != member.as_ref().map(|member| (member, &tls_key))
        {
            nodes.drop_node(name, refusal(name, revoked));
            if let Some(member) = member {
                let peer = Peer { member, candidates: Candidates::default(), online: false };
                let mut node = Node { peer, frame: Vec::new(), tls_key };
                node.publish(&mut nodes.audience);
                nodes.by_name.insert(name.to_owned(), node);
            }
        }
        self.changed.send_replace(());
    }

    pub fn note_word(&self) {
        *lock(&self.heard) = Some(Instant::now());
    }

    /// Since the last word from any attached node.
    pub fn silence(&self) -> Option<Duration> {
        lock(&self.heard).map(|at| at.elapsed())
    }

    pub fn hub_names(&self) -> Vec<String> {
        lock(&self.nodes).interfaces.keys().cloned().collect()
    }

    pub fn hub_interfaces(&self) -> BTreeSet<String> {
        lock(&self.nodes).interfaces.values().flatten().cloned().collect()
    }

    pub fn name_gateway(&self, name: Option<&str>) {
        let mut nodes = lock(&self.nodes);
        if nodes.gateway.as_deref() != name {
            nodes.gateway = name.map(str::to_owned);
            if let Some(name) = name {
                nodes.audience.tell_now(&Message::Gateway { name: name.into() }.encoded());
            }
        }
    }

    pub fn names(&self) -> Vec<String> {
        lock(&self.nodes).by_name.keys().cloned().collect()
    }

    /// The node that holds this certificate, or why it is turned away.
    pub fn admit(&self, name: &str, tls_key: &Digest) -> Result<Member, String> {
        let nodes = lock(&self.nodes);
        let node = nodes.by_name.get(name).filter(|node| node.tls_key.as_ref() == Some(tls_key));
        let revoked = nodes.excluding.get(name).is_some_and(|record| record.revoked);
        node.map(|node| node.peer.member.clone()).ok_or_else(|| refusal(name, revoked))
    }

    pub fn excludes(&self, name: &str, tls_key: &Digest) -> bool {
        let nodes = lock(&self.nodes);
        nodes.excluding.get(name).is_some_and(|record| record.exclusion(tls_key).is_some())
    }

    pub fn revoked(&self) -> Vec<(String, PeerSpec)> {
        let nodes = lock(&self.nodes);
        let revoked = nodes.excluding.iter().filter(|(_, record)| record.revoked);
        revoked.map(|(name, record)| (name.clone(), record.clone())).collect()
    }

    /// Every name that it has a record of, enrolled or not.
    pub fn known_names(&self) -> BTreeSet<String> {
        let Nodes { by_name, excluding, interfaces, .. } = &*lock(&self.nodes);
        by_name.keys().chain(excluding.keys()).chain(interfaces.keys()).cloned().collect()
    }

    /// Attaches the connection if it is new, which ends the node's earlier one, and announces it.
    pub fn announce(&self, member: &Member, outbox: &Arc<Outbox>, candidates: Candidates) {
        let Nodes { by_name, audience, gateway, .. } = &mut *lock(&self.nodes);
        let node = by_name
            .get_mut(&member.name)
            .filter(|node| node.peer.member == *member && !outbox.is_closed());
        let Some(node) = node else { return outbox.close() };
        let now = Peer { member: member.clone(), candidates, online: true };
        if node.peer != now {
            node.peer = now;
            node.publish(audience);
        }
        if !audience.has(member.address, outbox) {
            audience.add(member.address, outbox.clone()).inspect(|earlier| earlier.close());
            let others = by_name.values().filter(|node| node.peer.member.address != member.address);
            outbox.send_encoded(&others.map(|node| &node.frame[..]).collect::<Vec<_>>().concat());
            gateway.iter().for_each(|name| outbox.send(Message::Gateway { name: name.clone() }));
            outbox.send(Message::Synced);
        }
        self.changed.send_replace(());
    }

    pub fn detach(&self, member: &Member, outbox: &Arc<Outbox>) {
        let Nodes { by_name, audience, .. } = &mut *lock(&self.nodes);
        if !audience.has(member.address, outbox) {
            return;
        }
        audience.remove(member.address);
        if let Some(node) = by_name.get_mut(&member.name) {
            node.peer.online = false;
            node.publish(audience);
        }
        self.changed.send_replace(());
    }

    /// Sends the changes that have gathered, and says how long the next may gather.
    pub fn flush(&self) -> Duration {
        let audience = &mut lock(&self.nodes).audience;
        audience.flush();
        audience.pause()
    }

    pub fn outbox(&self, address: Ipv4Addr) -> Option<Arc<Outbox>> {
        lock(&self.nodes).audience.informed(address).cloned()
    }

    pub fn is_connected(&self, name: &str) -> bool {
        lock(&self.nodes).by_name.get(name).is_some_and(|node| node.peer.online)
    }

    /// The peers of the hub's own tunnel.
    pub fn entries(&self, own: Ipv4Addr) -> Vec<Entry> {
        let nodes = lock(&self.nodes);
        let entry = |Node { peer, .. }: &Node| Entry {
            member: peer.member.clone(),
            endpoints: peer.candidates.endpoints.clone(),
            relay: nodes
                .audience
                .outbox(peer.member.address)
                .map(|outbox| Relay { outbox: outbox.clone(), label: own }),
        };
        nodes.by_name.values().map(entry).collect()
    }
}

fn refusal(name: &str, revoked: bool) -> String {
    format!("{name} is {}", if revoked { "revoked" } else { "not enrolled with these keys" })
}
