//! Limits on connections, so that neither unauthenticated clients nor one node can use the hub up.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use overlay::lock;
use tokio::sync::oneshot;
use tokio::time::Instant;

/// Connections that have not shown a certificate yet, and likewise those that are passed through.
pub const MAX_CLIENTS_PER_SOURCE: usize = 64;
pub const MAX_CLIENTS: usize = 512;
/// New connections to the API server: 5 a second from one source and 50 in all, with 20 s of burst.
const PASSTHROUGH_RATE_PER_SOURCE: Rate =
    Rate { cost: Duration::from_millis(200), burst: Duration::from_secs(20) };
const PASSTHROUGH_RATE: Rate =
    Rate { cost: Duration::from_millis(20), burst: Duration::from_secs(20) };
/// For the tunnel and for policy, one that is in use and one that is closing. And health checks.
pub const MAX_CONNECTIONS_PER_NODE: usize = 6;
/// Each change of a node's endpoints goes to every other node, so after a few it gets one a second.
const ANNOUNCEMENT_RATE: Rate =
    Rate { cost: Duration::from_secs(1), burst: Duration::from_secs(8) };

/// A comparison of maps may have the whole map sent.
const COMPARISON_RATE: Rate = Rate { cost: Duration::from_secs(1), burst: Duration::from_secs(8) };

/// The size of a token bucket, as time: one token takes `cost` to refill, and all take `burst`.
struct Rate {
    cost: Duration,
    burst: Duration,
}

#[derive(Default)]
struct TokenBucket {
    full_at: Option<Instant>,
}

impl TokenBucket {
    /// A full bucket is the same as a new one, and need not be kept.
    fn is_full(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at <= now)
    }

    fn has_token(&self, rate: &Rate, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at + rate.cost <= now + rate.burst)
    }

    /// Takes a token, in advance if need be, and says how long it takes to arrive.
    fn take(&mut self, rate: &Rate, now: Instant) -> Duration {
        let full_at = self.full_at.map_or(now, |full_at| full_at.max(now)) + rate.cost;
        self.full_at = Some(full_at);
        full_at.saturating_duration_since(now + rate.burst)
    }
}

/// An IPv6 client has a whole /64.
fn source_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

/// A connection's slot, which is held until this is dropped. It resolves if a newer connection needs
/// the slot: a handshake is quick, so idle connections cannot keep a node out.
pub type Slot = oneshot::Receiver<()>;

/// The oldest comes first.
#[derive(Default)]
struct Slots(VecDeque<(IpAddr, oneshot::Sender<()>)>);

impl Slots {
    fn acquire(&mut self, source: IpAddr) -> Option<Slot> {
        self.0.retain(|(_, holder)| !holder.is_closed());
        if self.0.iter().filter(|(other, _)| *other == source).count() >= MAX_CLIENTS_PER_SOURCE {
            return None;
        }
        if self.0.len() == MAX_CLIENTS {
            self.0.pop_front();
        }
        let (holder, slot) = oneshot::channel();
        self.0.push_back((source, holder));
        Some(slot)
    }
}

/// For clients that have shown no certificate.
#[derive(Default)]
pub struct ClientLimits {
    unauthenticated: Mutex<Slots>,
    passthrough: Mutex<PassthroughLimits>,
}

#[derive(Default)]
struct PassthroughLimits {
    slots: Slots,
    total: TokenBucket,
    by_source: BTreeMap<IpAddr, TokenBucket>,
}

impl ClientLimits {
    pub fn acquire_unauthenticated(&self, client: IpAddr) -> Option<Slot> {
        lock(&self.unauthenticated).acquire(source_of(client))
    }

    /// For a connection to the API server, of which only so many may begin each second.
    pub fn acquire_passthrough(&self, client: IpAddr) -> Option<Slot> {
        let PassthroughLimits { slots, total, by_source } = &mut *lock(&self.passthrough);
        let now = Instant::now();
        let source = source_of(client);
        by_source.retain(|_, bucket| !bucket.is_full(now));
        let own = by_source.entry(source).or_default();
        if !own.has_token(&PASSTHROUGH_RATE_PER_SOURCE, now)
            || !total.has_token(&PASSTHROUGH_RATE, now)
        {
            return None;
        }
        let slot = slots.acquire(source)?;
        own.take(&PASSTHROUGH_RATE_PER_SOURCE, now);
        total.take(&PASSTHROUGH_RATE, now);
        Some(slot)
    }
}

/// For nodes that have authenticated.
#[derive(Default)]
pub struct NodeLimits {
    /// The table holds one reference to each node's, and each connection another.
    buckets: Mutex<BTreeMap<String, Arc<Mutex<NodeBuckets>>>>,
    /// Excluded machines cause one request to the API server at a time.
    pub(super) exclusion_lookup: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct NodeBuckets {
    announcements: TokenBucket,
    comparisons: TokenBucket,
}

impl NodeBuckets {
    fn is_full(&self, now: Instant) -> bool {
        self.announcements.is_full(now) && self.comparisons.is_full(now)
    }
}

/// One connection of a node, which counts until this is dropped.
pub struct NodePermit(Arc<Mutex<NodeBuckets>>);

impl NodeLimits {
    pub fn acquire(&self, name: &str) -> Option<NodePermit> {
        let mut buckets = lock(&self.buckets);
        // Each SSM registration is a new name. A bucket outlives its connections only until it is
        // full, so that reconnecting gains a node nothing.
        let now = Instant::now();
        buckets.retain(|_, bucket| Arc::strong_count(bucket) > 1 || !lock(bucket).is_full(now));
        let bucket = buckets.entry(name.to_owned()).or_default();
        let connections = Arc::strong_count(bucket) - 1;
        if connections >= MAX_CONNECTIONS_PER_NODE {
            return None;
        }
        Some(NodePermit(bucket.clone()))
    }

    /// How many names it keeps a limit for.
    pub fn tracked_names(&self) -> usize {
        lock(&self.buckets).len()
    }
}

impl NodePermit {
    pub async fn throttle_announcement(&self) {
        let delay = lock(&self.0).announcements.take(&ANNOUNCEMENT_RATE, Instant::now());
        wait(delay).await;
    }

    pub async fn throttle_comparison(&self) {
        let delay = lock(&self.0).comparisons.take(&COMPARISON_RATE, Instant::now());
        wait(delay).await;
    }
}

async fn wait(delay: Duration) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
}
