//! Counts the packets that policies and security groups deny, and logs their flows if asked to.

use std::cell::RefCell;
use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use netpol::nftables::log_group;
use netpol::policy::Direction;

use crate::control::DeniedFlow;
use crate::packet_log::{self, Headers, RecentFlows};
use crate::state::FirewallState;

const MAX_LINES_A_MINUTE: u32 = 60;

pub struct Denials {
    pub packets: BTreeMap<Direction, u64>,
    pub flows: RecentFlows<DeniedFlow>,
    log_limit: LogLimit,
}

impl Default for Denials {
    fn default() -> Self {
        Self {
            packets: Direction::ALL.map(|direction| (direction, 0)).into(),
            flows: RecentFlows::default(),
            log_limit: LogLimit::default(),
        }
    }
}

#[derive(Default)]
struct LogLimit {
    minute_began: Timestamp,
    lines: u32,
}

impl LogLimit {
    fn allows_another(&mut self, now: Timestamp) -> bool {
        if now.duration_since(self.minute_began).abs() >= SignedDuration::from_mins(1) {
            *self = Self { minute_began: now, lines: 0 };
        }
        self.lines = self.lines.saturating_add(1);
        self.lines <= MAX_LINES_A_MINUTE
    }
}

impl Denials {
    fn take(&mut self, state: &FirewallState, direction: Direction, batch: Vec<Headers>) {
        let leases = state.leases.borrow();
        let endpoints = leases.endpoints();
        let now = Timestamp::now();
        for Headers { source, destination, protocol, port } in batch {
            let own = if direction == Direction::Ingress { destination } else { source };
            let endpoint = endpoints.iter().find(|endpoint| endpoint.address == own);
            let pod = endpoint.map(|endpoint| endpoint.pod.name.clone());
            let flow = DeniedFlow { pod, direction, source, destination, protocol, port };
            if self.flows.note(flow.clone(), now)
                && state.settings.logs_denials
                && self.log_limit.allows_another(now)
            {
                let pod = flow.pod.as_ref().map_or_else(|| own.to_string(), ToString::to_string);
                tracing::info!("denied {direction} of {pod}: {source} to {}", flow.called());
            }
        }
    }
}

pub async fn count(state: &FirewallState, denials: &RefCell<Denials>) -> ! {
    let follow = |direction| {
        packet_log::follow(log_group(direction), move |packets, batch| {
            let mut denials = denials.borrow_mut();
            *denials.packets.entry(direction).or_default() += packets;
            denials.take(state, direction, batch);
        })
    };
    tokio::select! {
        never = follow(Direction::Ingress) => never,
        never = follow(Direction::Egress) => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scan_is_logged_only_in_part() {
        let mut limit = LogLimit::default();
        let at = |second: i64| Timestamp::from_second(1000 + second / 10).unwrap();
        assert_eq!((0..1200).filter(|&tick| limit.allows_another(at(tick))).count(), 120);
    }
}
