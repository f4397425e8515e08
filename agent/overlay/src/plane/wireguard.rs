//! WireGuard for one peer. Nothing else touches boringtun's session.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use boringtun::noise::rate_limiter::RateLimiter;
use boringtun::noise::{Tunn, TunnResult};
use boringtun::x25519::StaticSecret;
use mesh::map::Key;
use mesh::path::Time;

/// boringtun panics when its output does not fit. Every buffer that it gets has this much room,
/// and nothing longer than [`MAX_DATAGRAM`] is passed to it.
pub const ROOM: usize = 2048;
pub const MAX_DATAGRAM: usize = mesh::MTU as usize + mesh::OVERHEAD;
/// WireGuard's own five seconds are too long when the first attempt had no path yet.
const RETRY: Duration = Duration::from_secs(1);

/// The first byte of WireGuard's transport data.
const DATA_MESSAGE: u8 = 4;

pub struct WireGuard {
    tunn: Tunn,
    /// Packets wait for a session, or the peer has shown that it expects one.
    needs_session: bool,
    next_attempt: Time,
}

pub enum Encrypted {
    Data(usize),
    Handshake(usize),
    Queued,
}

pub enum Decrypted {
    Packet(usize),
    Reply(usize),
    Nothing,
    Rejected,
}

impl WireGuard {
    pub fn new(secret: &StaticSecret, peer: &Key, index: u32, limiter: Arc<RateLimiter>) -> Self {
        Self {
            tunn: Tunn::new(secret.clone(), peer.0.into(), None, None, index, Some(limiter)),
            needs_session: false,
            next_attempt: Time::ZERO,
        }
    }

    pub fn has_session(&self) -> bool {
        self.tunn.time_since_last_handshake().is_some()
    }

    pub fn encrypt(&mut self, now: Time, packet: &[u8], out: &mut [u8]) -> Encrypted {
        let length = match self.tunn.encapsulate(packet, out) {
            TunnResult::WriteToNetwork(data) if data[0] == DATA_MESSAGE => {
                return Encrypted::Data(data.len());
            }
            TunnResult::WriteToNetwork(handshake) => Some(handshake.len()),
            _ => None,
        };
        self.needs_session = true;
        let Some(length) = length else { return Encrypted::Queued };
        self.next_attempt = now + RETRY;
        Encrypted::Handshake(length)
    }

    pub fn decrypt(&mut self, source: IpAddr, datagram: &[u8], out: &mut [u8]) -> Decrypted {
        match self.tunn.decapsulate(Some(source), datagram, out) {
            TunnResult::WriteToTunnelV4(packet, _) | TunnResult::WriteToTunnelV6(packet, _) => {
                Decrypted::Packet(packet.len())
            }
            TunnResult::WriteToNetwork(reply) => Decrypted::Reply(reply.len()),
            TunnResult::Done => Decrypted::Nothing,
            TunnResult::Err(_) => Decrypted::Rejected,
        }
    }

    /// Sends the packets that waited, once there is a session.
    pub fn release_queued(&mut self, mut send: impl FnMut(&[u8])) {
        if self.needs_session && self.has_session() {
            self.needs_session = false;
            while let TunnResult::WriteToNetwork(data) =
                self.tunn.decapsulate(None, &[], &mut [0; ROOM])
            {
                send(data);
            }
        }
    }

    /// The peer is talking to us and we have no session, as after our restart. It gets a moment to
    /// start one itself.
    pub fn expect_session(&mut self, now: Time) {
        if !self.needs_session {
            self.needs_session = true;
            self.next_attempt = now + RETRY / 4;
        }
    }

    /// A new path has appeared, so a handshake that was lost need not wait.
    pub fn retry_soon(&mut self, now: Time) {
        self.next_attempt = self.next_attempt.min(now + RETRY / 20);
    }

    pub fn tick(&mut self, now: Time, active: bool, send: impl FnOnce(&[u8])) {
        let mut out = [0; ROOM];
        let due = self.needs_session && active && now >= self.next_attempt && !self.has_session();
        let result = match self.tunn.update_timers(&mut out) {
            TunnResult::WriteToNetwork(data) => return send(data),
            _ if due => self.tunn.format_handshake_initiation(&mut out, true),
            _ => return,
        };
        if let TunnResult::WriteToNetwork(handshake) = result {
            self.next_attempt = now + RETRY;
            send(handshake);
        }
    }
}
