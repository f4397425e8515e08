//! Reads the packets that a rule has logged as it dropped them, and keeps count of their flows.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::time::Duration;

use host::netlink::nflog::PacketLog;
use jiff::Timestamp;
use model::Result;
use tokio::time::sleep;

use crate::control::Counted;

const MAX_FLOWS: usize = 50;
/// A flood overflows the socket meanwhile, and so costs little. Its packets are still counted.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Headers {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    /// Its name, or else its number.
    pub protocol: String,
    pub port: Option<u16>,
}

fn headers_of(packet: &[u8]) -> Option<Headers> {
    let address_at = |offset: usize| Some(Ipv4Addr::from(*packet.get(offset..)?.first_chunk()?));
    let source = address_at(12)?;
    let destination = address_at(16)?;
    let header_length = usize::from(packet[0] & 0xf) * 4;
    let port = packet.get(header_length + 2..).and_then(<[u8]>::first_chunk).copied();
    let port = port.map(u16::from_be_bytes);
    let (protocol, port) = match packet[9] {
        1 => ("icmp".into(), None),
        6 => ("tcp".into(), port),
        17 => ("udp".into(), port),
        132 => ("sctp".into(), port),
        other => (other.to_string(), None),
    };
    Some(Headers { source, destination, protocol, port })
}

/// `take` gets each batch after the number of packets that it stands for. The rules hold whether or not
/// their log can be read, so a failure ends nothing else.
pub async fn follow(group: u16, take: impl Fn(u64, Vec<Headers>)) -> ! {
    let Err(problem) = read(group, take).await;
    tracing::warn!("dropped packets are not counted: {}", problem.one_line());
    std::future::pending().await
}

async fn read(group: u16, take: impl Fn(u64, Vec<Headers>)) -> Result<std::convert::Infallible> {
    let log = PacketLog::subscribe(group)?;
    let mut next_sequence = 0u32;
    loop {
        let packets = log.next_batch().await?;
        if let Some(last) = packets.last() {
            let following = last.sequence.wrapping_add(1);
            let count = following.wrapping_sub(std::mem::replace(&mut next_sequence, following));
            take(
                count.into(),
                packets.iter().filter_map(|packet| headers_of(&packet.start)).collect(),
            );
        }
        sleep(PAUSE).await;
    }
}

/// The latest comes first.
pub struct RecentFlows<F>(VecDeque<Counted<F>>);

impl<F> Default for RecentFlows<F> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<F: PartialEq + Clone> RecentFlows<F> {
    /// Says whether the flow is new.
    pub fn note(&mut self, flow: F, now: Timestamp) -> bool {
        let known = self.0.iter().position(|counted| counted.flow == flow);
        let earlier = known.and_then(|at| self.0.remove(at)).map_or(0, |counted| counted.packets);
        self.0.push_front(Counted { last_seen: now, packets: earlier + 1, flow });
        self.0.truncate(MAX_FLOWS);
        known.is_none()
    }

    pub fn to_vec(&self) -> Vec<Counted<F>> {
        self.0.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_pushes_out_old_flows_and_a_repeat_is_counted() {
        let mut flows = RecentFlows::default();
        assert!((1..=100).all(|port| flows.note(port, Timestamp::UNIX_EPOCH)));
        assert!(!flows.note(60, Timestamp::UNIX_EPOCH));
        let seen =
            Vec::from_iter(flows.to_vec().iter().map(|counted| (counted.flow, counted.packets)));
        assert_eq!(seen.len(), MAX_FLOWS);
        assert_eq!(seen[..2], [(60, 2), (100, 1)]);
    }

    #[test]
    fn a_packet_may_end_anywhere() {
        let packet =
            [0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 2, 10, 0, 1, 2, 0, 9, 0, 53];
        for length in 0..=packet.len() {
            let port = headers_of(&packet[..length]).map(|headers| headers.port);
            let expected = match length {
                ..20 => None,
                20..24 => Some(None),
                _ => Some(Some(53)),
            };
            assert_eq!(port, expected);
        }
    }
}
