//! What every part of the data plane knows of this machine.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::x25519::{PublicKey, StaticSecret};
use mesh::map::Member;
use mesh::path::Time;
use mesh::stun;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::forwarder::Forwarder;
use super::send_queue::Total;
use super::udp_relay::UdpRelays;
use crate::drops::Drops;

/// Handshakes a second from all sources, above which a sender must first prove its address.
const HANDSHAKES: u64 = 500;

/// This machine's part in STUN, which shares the tunnel's port.
pub enum Stun {
    Server,
    /// Where the answers to our own requests go.
    Client(mpsc::Sender<(stun::Id, SocketAddr)>),
}

pub struct Context {
    pub own: Member,
    pub secret: StaticSecret,
    /// Shared with every tunnel, since a handshake can answer only one limiter's challenge.
    pub limiter: Arc<RateLimiter>,
    /// Has the timers run now.
    pub wake_timers: Notify,
    /// The peers, by index, whose queues wait for a relay or for a path to run empty.
    pub held: Mutex<BTreeSet<u32>>,
    pub wake_held: Arc<Notify>,
    pub queued_bytes: Total,
    pub stun: Stun,
    pub udp_relays: UdpRelays,
    pub forwarder: Arc<Forwarder>,
    pub drops: Arc<Drops>,
    /// The hub that last forwarded to us or took the VPC's routes, so both directions use one hub.
    gateway: AtomicU32,
    started: Instant,
}

impl Context {
    pub fn new(secret: StaticSecret, own: Member, stun: Stun) -> Self {
        Self {
            limiter: RateLimiter::new(&PublicKey::from(&secret), HANDSHAKES).into(),
            wake_timers: Notify::new(),
            held: Mutex::default(),
            wake_held: Arc::default(),
            queued_bytes: Total::default(),
            udp_relays: UdpRelays::default(),
            forwarder: Arc::default(),
            drops: Arc::default(),
            gateway: AtomicU32::default(),
            started: Instant::now(),
            own,
            secret,
            stun,
        }
    }

    pub fn now(&self) -> Time {
        self.started.elapsed()
    }

    pub fn gateway(&self) -> Ipv4Addr {
        self.gateway.load(Relaxed).into()
    }

    pub fn set_gateway(&self, hub: Ipv4Addr) {
        self.gateway.store(hub.into(), Relaxed);
    }
}
