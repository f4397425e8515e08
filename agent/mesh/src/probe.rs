//! Authenticated pings, which share a socket with WireGuard and STUN.
//!
//! A probe is the magic, a kind, the first 8 bytes of the sender's key, an 8-byte ID, a 16-byte tag
//! and padding. The tag covers the length, so a probe cannot pass for a larger one.

use aws_lc_rs::{constant_time, hmac};

use crate::map::Key;

const MAGIC: &[u8; 4] = b"GRFT";
const SIGNED: usize = 21;
const LENGTH: usize = SIGNED + 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeKind {
    Ping = 1,
    /// A ping by relay that also asks the peer to probe back now, which opens both NATs at once.
    Call = 2,
    Pong = 3,
    /// By relay, from behind a hard NAT: its sockets are open, so probe its ports. It gets no pong.
    Invitation = 4,
}

/// The start of a public key, by which a probe names its sender.
pub type KeyPrefix = [u8; 8];

pub fn key_prefix(key: &Key) -> KeyPrefix {
    std::array::from_fn(|at| key.0[at])
}

/// Who a datagram claims to be from, if it is a probe.
pub fn claimed_sender(datagram: &[u8]) -> Option<KeyPrefix> {
    let after_magic = datagram.get(..LENGTH)?.strip_prefix(MAGIC)?;
    after_magic[1..].first_chunk().copied()
}

/// The key that two peers share for probes.
pub struct ProbeKey(hmac::Key);

impl ProbeKey {
    /// `shared` is the X25519 agreement of their WireGuard keys.
    pub fn new(shared: &[u8; 32]) -> Self {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"nodegraft probe 1"), shared);
        Self(hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()))
    }

    fn tag(&self, signed: &[u8], length: usize) -> hmac::Tag {
        hmac::sign(&self.0, &[signed, &(length as u32).to_be_bytes()].concat())
    }

    /// The probe is padded to `length` bytes.
    pub fn encode(&self, kind: ProbeKind, sender: KeyPrefix, id: u64, length: usize) -> Vec<u8> {
        let mut probe = [&MAGIC[..], &[kind as u8], &sender, &id.to_be_bytes()].concat();
        let length = length.max(LENGTH);
        probe.extend_from_slice(&self.tag(&probe, length).as_ref()[..LENGTH - SIGNED]);
        probe.resize(length, 0);
        probe
    }

    pub fn decode(&self, probe: &[u8]) -> Option<(ProbeKind, u64)> {
        let (signed, tag) = probe.get(..LENGTH)?.split_at(SIGNED);
        constant_time::verify_slices_are_equal(
            &self.tag(signed, probe.len()).as_ref()[..tag.len()],
            tag,
        )
        .ok()?;
        let kind = [ProbeKind::Ping, ProbeKind::Call, ProbeKind::Pong, ProbeKind::Invitation]
            .into_iter()
            .find(|&kind| kind as u8 == signed[4])?;
        Some((kind, u64::from_be_bytes(*signed.last_chunk()?)))
    }
}
