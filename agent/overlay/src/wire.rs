//! Frames over a stream, with a bounded queue for what is sent.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::sync::Mutex;

use mesh::frame::{Frame, HEADER, MAX_BODY, Message};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use crate::lock;

/// The most that may wait for one peer of a connection, and for all of them. A flood fills its own
/// share and leaves room for the others.
const MAX_PEER_BYTES: usize = 384 << 10;
const MAX_PACKET_BYTES: usize = 2 << 20;
/// A reader that lets this much pile up has missed changes to the map, and has to start over.
const MAX_QUEUE_BYTES: usize = 8 << 20;
/// An inbox grows when a read fills it. Most of a hub's connections carry little but pings.
const MIN_INBOX_BYTES: usize = 1 << 10;
const MAX_INBOX_BYTES: usize = 2 * (HEADER + MAX_BODY);

#[derive(Default)]
pub struct Outbox {
    queue: Mutex<Queue>,
    filled: Notify,
    taken: Notify,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    shares: BTreeMap<Ipv4Addr, usize>,
    closed: bool,
}

impl Outbox {
    /// Says whether there was room.
    pub fn packet(&self, peer: Ipv4Addr, payload: &[u8]) -> bool {
        let queue = &mut *lock(&self.queue);
        let share = queue.shares.entry(peer).or_default();
        // A peer that has nothing waiting gets in even while several others flood.
        if queue.closed
            || *share > MAX_PEER_BYTES
            || (queue.bytes.len() > MAX_PACKET_BYTES && *share > 0)
        {
            return false;
        }
        *share += 2 * HEADER + payload.len();
        Frame::Packet { peer, payload }.encode(&mut queue.bytes);
        self.filled.notify_one();
        true
    }

    pub fn send<'a>(&self, frame: impl Into<Frame<'a>>) {
        let mut bytes = Vec::new();
        frame.into().encode(&mut bytes);
        self.send_encoded(&bytes);
    }

    pub fn send_encoded(&self, bytes: &[u8]) {
        let mut queue = lock(&self.queue);
        queue.closed |= queue.bytes.len() > MAX_QUEUE_BYTES;
        if !queue.closed {
            queue.bytes.extend_from_slice(bytes);
        }
        self.filled.notify_one();
    }

    /// What is queued still goes out.
    pub fn close(&self) {
        lock(&self.queue).closed = true;
        self.filled.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.queue).closed
    }

    /// Waits until the writer has taken all that is queued now.
    pub async fn until_taken(&self) {
        let taken = self.taken.notified();
        if !lock(&self.queue).bytes.is_empty() {
            taken.await;
        }
    }

    /// Writes all that has gathered at once, until the outbox is closed.
    pub async fn drain(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            self.filled.notified().await;
            let (bytes, closed) = {
                let mut queue = lock(&self.queue);
                queue.shares.clear();
                (std::mem::take(&mut queue.bytes), queue.closed)
            };
            self.taken.notify_waiters();
            stream.write_all(&bytes).await?;
            stream.flush().await?;
            if closed {
                return stream.shutdown().await;
            }
        }
    }
}

pub async fn write_message(
    stream: &mut (impl AsyncWrite + Unpin),
    message: Message,
) -> io::Result<()> {
    stream.write_all(&message.encoded()).await?;
    stream.flush().await
}

/// Bytes that have been read and not yet taken as frames.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    /// A malformed frame is an error of the kind `InvalidData`.
    pub fn frame(&mut self) -> io::Result<Option<Frame<'_>>> {
        let decoded = Frame::decode(&self.bytes[self.taken..]);
        let decoded = decoded
            .map_err(|_| io::Error::new(ErrorKind::InvalidData, "a malformed frame arrived"))?;
        Ok(decoded.map(|(frame, length)| {
            self.taken += length;
            frame
        }))
    }

    /// Reads more, once [`Self::frame`] has none left. It is safe to cancel.
    pub async fn fill(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let was_full = self.bytes.len() == self.bytes.capacity();
        self.bytes.drain(..std::mem::take(&mut self.taken));
        if was_full {
            let room = (2 * self.bytes.capacity()).clamp(MIN_INBOX_BYTES, MAX_INBOX_BYTES);
            self.bytes.reserve_exact(room.saturating_sub(self.bytes.len()));
        }
        match stream.read_buf(&mut self.bytes).await {
            Ok(1..) => Ok(()),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
            _ if self.bytes.is_empty() => {
                Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"))
            }
            _ => Err(io::Error::new(ErrorKind::InvalidData, "the connection ended within a frame")),
        }
    }

    /// The next message that this version knows.
    pub async fn message(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Message> {
        loop {
            match self.frame()? {
                Some(Frame::Unknown) => continue,
                Some(Frame::Message(message)) if *message == Message::Unknown => continue,
                Some(Frame::Message(message)) => return Ok(*message),
                Some(_) => {
                    return Err(io::Error::new(ErrorKind::InvalidData, "a message was expected"));
                }
                None => {}
            }
            self.fill(stream).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_are_bounded_and_leave_room_for_a_quiet_peer() {
        let outbox = Outbox::default();
        for flooder in 0..20 {
            (0..1000).for_each(|_| _ = outbox.packet(Ipv4Addr::from_bits(flooder), &[0; 1400]));
            assert!(!outbox.packet(Ipv4Addr::from_bits(flooder), &[0; 1400]));
        }
        assert!(outbox.packet(Ipv4Addr::LOCALHOST, &[0; 1400]));
        assert!(lock(&outbox.queue).bytes.len() < MAX_PACKET_BYTES + MAX_PEER_BYTES);
    }

    #[test]
    fn a_reader_that_misses_messages_is_cut_off() {
        let outbox = Outbox::default();
        (0..10).for_each(|_| outbox.send_encoded(&[0; 1 << 20]));
        assert!(outbox.is_closed());
    }
}
