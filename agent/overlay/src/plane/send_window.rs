//! Keeps the workers that send to one peer within WireGuard's replay window.
//!
//! A packet gets its counter under the peer's lock, and is sent after that is released. The peer
//! drops a packet that 1,024 later ones have overtaken, as they would while its worker waits for
//! a CPU. So the other workers may get only so far ahead of it.

/// It leaves room for one more read that is all fragments, and for keepalives.
const MAX_LEAD: u64 = 512;

#[derive(Default)]
pub struct SendWindow {
    encrypted: u64,
    /// For each worker with packets still to send, the number of its first.
    unsent: Vec<u64>,
}

/// A worker's promise to send what it has encrypted.
#[must_use]
pub struct Reservation(u64);

impl SendWindow {
    pub fn is_full(&self) -> bool {
        self.unsent.iter().any(|first| self.encrypted - first >= MAX_LEAD)
    }

    pub fn reserve(&mut self) -> Reservation {
        self.unsent.push(self.encrypted);
        Reservation(self.encrypted)
    }

    pub fn advance(&mut self, packets: u64) {
        self.encrypted += packets;
    }

    pub fn release(&mut self, reservation: Reservation) {
        if let Some(at) = self.unsent.iter().position(|&first| first == reservation.0) {
            self.unsent.swap_remove(at);
        }
    }
}
