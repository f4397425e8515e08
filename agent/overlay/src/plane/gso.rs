//! Encrypted datagrams for one peer, side by side in one buffer, so that one call sends many.

use std::ops::Range;

use super::wireguard::{MAX_DATAGRAM, ROOM};

/// What one UDP send may carry.
const MAX_BATCH_BYTES: usize = 65_487;
/// So many datagrams still fit in one send when each gets the UDP relay's header.
pub const MAX_RELAYED_SEGMENTS: usize = MAX_BATCH_BYTES / (MAX_DATAGRAM + mesh::relay::HEADER);

/// Datagrams of one size, of which the last may be shorter.
struct GsoBatch {
    bytes: Range<usize>,
    segment_size: usize,
}

impl GsoBatch {
    fn has_room_for(&self, length: usize, max_segments: usize) -> bool {
        let limit = MAX_BATCH_BYTES.min(self.segment_size * max_segments);
        length <= self.segment_size
            && self.bytes.len() + length <= limit
            && self.bytes.len().is_multiple_of(self.segment_size)
    }
}

#[derive(Default)]
pub struct GsoQueue {
    buffer: Vec<u8>,
    batches: Vec<GsoBatch>,
}

impl GsoQueue {
    fn end(&self) -> usize {
        self.batches.last().map_or(0, |batch| batch.bytes.end)
    }

    /// Where the next datagram is written, before [`Self::commit`].
    pub fn spare(&mut self) -> &mut [u8] {
        let end = self.end();
        if self.buffer.len() < end + ROOM {
            self.buffer.resize(end + ROOM, 0);
        }
        &mut self.buffer[end..]
    }

    pub fn commit(&mut self, length: usize, max_segments: usize) {
        let end = self.end();
        match self.batches.last_mut() {
            Some(open) if open.has_room_for(length, max_segments) => open.bytes.end += length,
            _ => self.batches.push(GsoBatch { bytes: end..end + length, segment_size: length }),
        }
    }

    /// Gives `send` each batch with its segment size. The last is kept if another datagram of its
    /// size would fit.
    pub fn send_full(&mut self, max_segments: usize, send: impl FnMut(&[u8], usize)) {
        let open = self.batches.pop_if(|last| last.has_room_for(last.segment_size, max_segments));
        self.send_all(send);
        if let Some(GsoBatch { bytes, segment_size }) = open {
            self.batches.push(GsoBatch { bytes: 0..bytes.len(), segment_size });
            if bytes.start > 0 {
                self.buffer.copy_within(bytes, 0);
            }
        }
    }

    pub fn send_all(&mut self, mut send: impl FnMut(&[u8], usize)) {
        for batch in self.batches.drain(..) {
            send(&self.buffer[batch.bytes], batch.segment_size);
        }
    }
}
