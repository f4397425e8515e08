//! The attached nodes, and the updates to the map that they have yet to be sent.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use mesh::publisher::Audience;
use overlay::lock;
use overlay::outbox::Outbox;

/// A write to a connection costs far more than its bytes, so updates are batched for longer in a
/// larger fleet: a quarter of a second among 1,000 nodes.
const BATCH_TIME_PER_NODE: Duration = Duration::from_micros(250);
const MIN_BATCH_TIME: Duration = Duration::from_millis(20);

/// The updates form one stream of bytes for each audience, in which each subscriber has an offset.
///
/// The caller makes its calls of `subscribe`, `unsubscribe` and `publish` one at a time. All other
/// methods may run beside those, on any thread.
#[derive(Default)]
pub struct Broadcast {
    subscribers: ArcSwap<BTreeMap<Ipv4Addr, Arc<Subscriber>>>,
    resuming: Stream,
    plain: Stream,
}

#[derive(Default)]
struct Stream {
    backlog: Mutex<Backlog>,
    /// The length of the whole stream.
    end: AtomicU64,
}

/// The end of the stream, which not every subscriber has yet.
#[derive(Default)]
struct Backlog {
    start: u64,
    bytes: Vec<u8>,
}

struct Subscriber {
    outbox: Arc<Outbox>,
    audience: Audience,
    /// It changes only under the backlog's lock.
    offset: AtomicU64,
}

/// What became of a relayed packet.
#[derive(Debug, PartialEq, Eq)]
pub enum Relayed {
    Queued,
    QueueFull,
    NoPeer,
}

impl Broadcast {
    /// The outbox must already hold the map as it is now. Gives the one that this replaces.
    pub fn subscribe(
        &self,
        address: Ipv4Addr,
        outbox: Arc<Outbox>,
        audience: Audience,
    ) -> Option<Arc<Outbox>> {
        let offset = AtomicU64::new(self.stream(audience).end.load(Ordering::Acquire));
        let mut subscribers = BTreeMap::clone(&self.subscribers.load());
        let replaced =
            subscribers.insert(address, Arc::new(Subscriber { outbox, audience, offset }));
        self.subscribers.store(Arc::new(subscribers));
        replaced.map(|subscriber| subscriber.outbox.clone())
    }

    pub fn unsubscribe(&self, address: Ipv4Addr) -> Option<Arc<Outbox>> {
        let outbox = self.outbox(address)?;
        let mut subscribers = BTreeMap::clone(&self.subscribers.load());
        subscribers.remove(&address);
        self.subscribers.store(Arc::new(subscribers));
        Some(outbox)
    }

    pub fn outbox(&self, address: Ipv4Addr) -> Option<Arc<Outbox>> {
        self.subscribers.load().get(&address).map(|subscriber| subscriber.outbox.clone())
    }

    pub fn is_subscribed(&self, address: Ipv4Addr, outbox: &Arc<Outbox>) -> bool {
        self.outbox(address).is_some_and(|subscribed| Arc::ptr_eq(&subscribed, outbox))
    }

    /// It goes out with the next flush, or ahead of a relayed packet.
    pub fn publish(&self, frames: &[u8]) {
        self.publish_to(Audience::Resuming, frames);
        self.publish_to(Audience::Plain, frames);
    }

    pub fn publish_to(&self, audience: Audience, frames: &[u8]) {
        let stream = self.stream(audience);
        let mut backlog = lock(&stream.backlog);
        backlog.bytes.extend_from_slice(frames);
        stream.end.fetch_add(frames.len() as u64, Ordering::Release);
    }

    /// Sends one subscriber what `frames` gives, after every update so far.
    pub fn send_to(&self, address: Ipv4Addr, frames: impl FnOnce(Audience) -> Vec<u8>) {
        if let Some(subscriber) = self.subscribers.load().get(&address) {
            self.catch_up(subscriber);
            subscriber.outbox.send_encoded(&frames(subscriber.audience));
        }
    }

    pub fn publish_now(&self, frame: &[u8]) {
        self.publish(frame);
        self.flush();
    }

    pub fn flush(&self) {
        // Read first: whoever subscribes after the next line starts at this offset or a later one.
        let ends = [&self.resuming, &self.plain].map(|it| (it, it.end.load(Ordering::Acquire)));
        for subscriber in self.subscribers.load_full().values() {
            self.catch_up(subscriber);
        }
        for (stream, flushed) in ends {
            let mut backlog = lock(&stream.backlog);
            if let Some(length) = flushed.checked_sub(backlog.start) {
                backlog.bytes = backlog.bytes.split_off(length as usize);
                backlog.start = flushed;
            }
        }
    }

    /// How long to batch updates after a flush.
    pub fn batch_time(&self) -> Duration {
        MIN_BATCH_TIME.max(BATCH_TIME_PER_NODE * self.subscribers.load().len() as u32)
    }

    /// A packet must not overtake the update that tells of its sender. While no update is waiting,
    /// this locks only the recipient's own queue.
    pub fn relay(&self, source: Ipv4Addr, destination: Ipv4Addr, payload: &[u8]) -> Relayed {
        let subscribers = self.subscribers.load();
        let Some(subscriber) = subscribers.get(&destination) else { return Relayed::NoPeer };
        self.catch_up(subscriber);
        if subscriber.outbox.packet(source, payload) { Relayed::Queued } else { Relayed::QueueFull }
    }

    fn stream(&self, audience: Audience) -> &Stream {
        match audience {
            Audience::Resuming => &self.resuming,
            Audience::Plain => &self.plain,
        }
    }

    fn catch_up(&self, subscriber: &Subscriber) {
        let stream = self.stream(subscriber.audience);
        if subscriber.offset.load(Ordering::Acquire) == stream.end.load(Ordering::Acquire) {
            return;
        }
        let backlog = lock(&stream.backlog);
        // One that has just been unsubscribed may have missed a flush.
        let Some(sent) = subscriber.offset.load(Ordering::Acquire).checked_sub(backlog.start)
        else {
            return;
        };
        subscriber.outbox.send_encoded(&backlog.bytes[sent as usize..]);
        subscriber.offset.store(backlog.start + backlog.bytes.len() as u64, Ordering::Release);
    }
}
