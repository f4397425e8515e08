//! Reads and writes frames on a stream.

use std::io::{self, ErrorKind};

use mesh::frame::{Frame, HEADER, MAX_BODY, Message};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// An inbox grows when a read fills it. Most of a hub's connections carry little but pings.
const MIN_INBOX_BYTES: usize = 1 << 10;
const MAX_INBOX_BYTES: usize = 2 * (HEADER + MAX_BODY);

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
