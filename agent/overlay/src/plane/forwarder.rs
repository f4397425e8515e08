//! The hub's end of the UDP relay. It runs on the workers, and has no queue of its own.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use mesh::packet::Ecn;
use mesh::path::Time;
use mesh::probe;
use mesh::relay::{Datagram, HubBinding, Kind, RelayKey, Secret};

use super::gso::GsoQueue;
use super::io::{Datagrams, Envelope, Udp};
use crate::drops::{Drops, Reason};
use crate::lock;
use crate::outbox::Outbox;

/// The nodes that may use the relay, by overlay address. On a node there are none.
#[derive(Default)]
pub struct Forwarder(RwLock<BTreeMap<Ipv4Addr, Arc<Client>>>);

struct Client {
    key: RelayKey,
    /// The hub closes it the moment that the node is revoked, or connects again.
    outbox: Arc<Outbox>,
    binding: Mutex<HubBinding>,
}

/// A node may use the relay until this is dropped, or its connection's outbox is closed.
pub struct Admission {
    forwarder: Arc<Forwarder>,
    node: Ipv4Addr,
    client: Arc<Client>,
}

impl Admission {
    /// Takes the challenge that the node has repeated over its connection.
    pub fn bind(&self, challenge: u64) {
        lock(&self.client.binding).on_answer(challenge);
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut clients = self.forwarder.0.write().unwrap_or_else(PoisonError::into_inner);
        if clients.get(&self.node).is_some_and(|client| Arc::ptr_eq(client, &self.client)) {
            clients.remove(&self.node);
        }
    }
}

impl Forwarder {
    /// For a node that is attached by the connection of `outbox`.
    pub fn admit(
        self: &Arc<Self>,
        node: Ipv4Addr,
        secret: &Secret,
        outbox: Arc<Outbox>,
    ) -> Admission {
        let key = RelayKey::new(secret);
        let client = Arc::new(Client { key, outbox, binding: Mutex::default() });
        let mut clients = self.0.write().unwrap_or_else(PoisonError::into_inner);
        // A connection that has been replaced must not displace its successor.
        if !client.outbox.is_closed() {
            clients.insert(node, client.clone());
        }
        Admission { forwarder: self.clone(), node, client }
    }

    pub fn admits(&self, node: Ipv4Addr) -> bool {
        self.client(node).is_some()
    }

    fn client(&self, node: Ipv4Addr) -> Option<Arc<Client>> {
        let client = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&node).cloned();
        client.filter(|client| !client.outbox.is_closed())
    }

    /// Takes a request, or a datagram to forward. `datagram` is what `bytes` hold.
    pub(super) fn on_datagram(
        &self,
        out: &mut Forwarding<'_>,
        now: Time,
        Envelope { from, ecn }: Envelope,
        datagram: &Datagram<'_>,
        bytes: &[u8],
    ) -> Result<(), Reason> {
        let sender = self.client(datagram.source).ok_or(Reason::Unauthenticated)?;
        let is_request = datagram.kind == Kind::Request;
        let may_send = is_request || lock(&sender.binding).address(now) == Some(from);
        if !may_send || !sender.key.verifies(bytes) {
            return Err(Reason::Unauthenticated);
        }
        if is_request {
            let (count, _) = datagram.numbers().ok_or(Reason::Malformed)?;
            let random = u64::from_ne_bytes(crate::random());
            let challenge = lock(&sender.binding).on_request(now, from, count, random);
            if let Some(challenge) = challenge {
                let challenge = sender.key.challenge(datagram.source, count, challenge);
                out.udp.send(from, Datagrams::one(&challenge));
            }
            return Ok(());
        }
        let recipient = self.client(datagram.destination);
        let to = recipient.as_ref().and_then(|recipient| lock(&recipient.binding).address(now));
        let is_probe = probe::claimed_sender(datagram.body).is_some();
        if let Some(to) = to {
            out.push(to, ecn, &Datagram { kind: Kind::Deliver, ..*datagram }, is_probe);
        } else if !is_probe {
            // The recipient has just moved or connected again. The sender learns that from the loss
            // of its probes, and the connection carries its data until then.
            let outbox = &recipient.ok_or(Reason::NoPath)?.outbox;
            if !outbox.packet(datagram.source, datagram.body) {
                return Err(Reason::QueueFull);
            }
        }
        Ok(())
    }
}

/// Gathers the datagrams that follow each other to one address, so that one call sends many.
pub struct Forwarding<'a> {
    udp: &'a dyn Udp,
    drops: &'a Drops,
    queue: &'a mut GsoQueue,
    /// What those in the queue have in common.
    to: Option<(SocketAddr, Ecn)>,
}

impl<'a> Forwarding<'a> {
    pub fn new(udp: &'a dyn Udp, drops: &'a Drops, queue: &'a mut GsoQueue) -> Self {
        Self { udp, drops, queue, to: None }
    }

    fn push(&mut self, to: SocketAddr, ecn: Ecn, datagram: &Datagram<'_>, is_probe: bool) {
        if is_probe {
            // It may be too large on purpose, and the kernel would refuse its whole batch.
            let spare = self.queue.spare();
            let length = datagram.write(spare);
            self.udp.send(to, Datagrams::one(&spare[..length]));
            return;
        }
        if self.to != Some((to, ecn)) {
            self.flush();
            self.to = Some((to, ecn));
        }
        let max_segments = self.udp.max_segments();
        let length = datagram.write(self.queue.spare());
        self.queue.commit(length, max_segments);
        self.queue.send_full(max_segments, sender(self.udp, self.drops, to, ecn));
    }

    pub fn flush(&mut self) {
        if let Some((to, ecn)) = self.to.take() {
            self.queue.send_all(sender(self.udp, self.drops, to, ecn));
        }
    }
}

fn sender<'a>(
    udp: &'a dyn Udp,
    drops: &'a Drops,
    to: SocketAddr,
    ecn: Ecn,
) -> impl FnMut(&[u8], usize) {
    move |contents, segment_size| {
        if !udp.send(to, Datagrams { contents, segment_size, ecn }) {
            drops.count(Reason::QueueFull);
        }
    }
}
