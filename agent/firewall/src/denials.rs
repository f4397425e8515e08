//! Counts the packets that the policies deny, and keeps the latest flows for `policy status`.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use host::netlink::nflog::PacketLog;
use jiff::Timestamp;
use model::Result;
use netpol::nftables::{Endpoint, log_group};
use netpol::policy::Direction;
use tokio::time::sleep;

use crate::control::{Denial, DeniedFlow};
use crate::state::FirewallState;

const MAX_FLOWS: usize = 50;
/// A flood overflows the socket meanwhile, and so costs little. Its packets are still counted.
const PAUSE: Duration = Duration::from_millis(100);

pub struct Denials {
    pub packets: BTreeMap<Direction, u64>,
    /// The latest comes first.
    pub flows: VecDeque<Denial>,
}

impl Default for Denials {
    fn default() -> Self {
        Self {
            packets: Direction::ALL.map(|direction| (direction, 0)).into(),
            flows: VecDeque::new(),
        }
    }
}

impl Denials {
    fn note(&mut self, flow: DeniedFlow, now: Timestamp) {
        let known = self.flows.iter().position(|denial| denial.flow == flow);
        let earlier = known.and_then(|at| self.flows.remove(at)).map_or(0, |denial| denial.packets);
        self.flows.push_front(Denial { last_seen: now, packets: earlier + 1, flow });
        self.flows.truncate(MAX_FLOWS);
    }
}

fn flow_of(packet: &[u8], direction: Direction, endpoints: &[Endpoint]) -> Option<DeniedFlow> {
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
    let own = if direction == Direction::Ingress { destination } else { source };
    let endpoint = endpoints.iter().find(|endpoint| endpoint.address == own);
    let pod = endpoint.map(|endpoint| endpoint.pod.name.clone());
    Some(DeniedFlow { pod, direction, source, destination, protocol, port })
}

/// The rules hold whether or not their log can be read, so a failure ends nothing else.
pub async fn count(state: &FirewallState, denials: &RefCell<Denials>) -> ! {
    let readers = Direction::ALL.map(async |direction| {
        if let Err(problem) = read_log(state, denials, direction).await {
            tracing::warn!("denials are not counted: {}", problem.one_line());
        }
    });
    futures::future::join_all(readers).await;
    std::future::pending().await
}

async fn read_log(
    state: &FirewallState,
    denials: &RefCell<Denials>,
    direction: Direction,
) -> Result<()> {
    let log = PacketLog::subscribe(log_group(direction))?;
    let mut next_sequence = 0u32;
    loop {
        let packets = log.next_batch().await?;
        {
            let leases = state.leases.borrow();
            let endpoints = leases.endpoints();
            let mut denials = denials.borrow_mut();
            for packet in packets {
                let missed = packet.sequence.wrapping_sub(next_sequence);
                next_sequence = packet.sequence.wrapping_add(1);
                *denials.packets.entry(direction).or_default() += u64::from(missed) + 1;
                if let Some(flow) = flow_of(&packet.start, direction, &endpoints) {
                    denials.note(flow, Timestamp::now());
                }
            }
        }
        sleep(PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn udp_to(port: u16) -> Vec<u8> {
        let header = [0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 10, 0, 0, 2, 10, 0, 1, 2];
        [&header[..], &[0, 9], &port.to_be_bytes()].concat()
    }

    #[test]
    fn a_scan_pushes_out_old_flows_and_a_repeat_is_counted() {
        let mut denials = Denials::default();
        for port in (1..=100).chain([60]) {
            let flow = flow_of(&udp_to(port), Direction::Egress, &[]).unwrap();
            denials.note(flow, Timestamp::UNIX_EPOCH);
        }
        let seen =
            Vec::from_iter(denials.flows.iter().map(|denial| (denial.flow.port, denial.packets)));
        assert_eq!(seen.len(), MAX_FLOWS);
        assert_eq!(seen[..2], [(Some(60), 2), (Some(100), 1)]);
    }

    #[test]
    fn a_packet_may_end_anywhere() {
        let packet = udp_to(53);
        for length in 0..=packet.len() {
            let port = flow_of(&packet[..length], Direction::Ingress, &[]).map(|flow| flow.port);
            let expected = match length {
                ..20 => None,
                20..24 => Some(None),
                _ => Some(Some(53)),
            };
            assert_eq!(port, expected);
        }
    }
}
