//! Keeps a new path from overtaking the old one by more than WireGuard's replay window.
//!
//! The peer drops a packet that 1,024 later ones have passed. So after a switch only so many go by
//! the new path until the old one has run empty, which the answer to a probe behind them shows.

use std::time::Duration;

use crate::route::{Route, Time};

/// It leaves room for one more read of the interface, and for what waited for a handshake.
const MAX_LEAD: usize = 512;
/// A packet that takes longer is given up, since the old path may be dead.
const MAX_FLIGHT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Handover {
    /// The way of the last packet, and its time.
    last: Option<(Route, Time)>,
    draining: Vec<Draining>,
}

struct Draining {
    route: Route,
    until: Time,
    lead: usize,
    probes: Vec<u64>,
}

impl Handover {
    /// Notes that packets are about to take `route`. Gives the one that they leave, to be probed.
    pub fn switch_to(&mut self, now: Time, route: Route) -> Option<Route> {
        self.draining.retain(|old| now < old.until && old.route != route);
        let (old, last_sent) = self.last.take_if(|(old, _)| *old != route)?;
        let until = last_sent + MAX_FLIGHT;
        // The relay over TCP is taken only when the path before it has failed.
        if route == Route::Relay || now >= until {
            return None;
        }
        self.draining.push(Draining { route: old, until, lead: 0, probes: Vec::new() });
        Some(old)
    }

    pub fn on_sent(&mut self, now: Time, route: Route, packets: usize) {
        self.last = Some((route, now));
        self.draining.iter_mut().for_each(|old| old.lead += packets);
    }

    pub fn on_probe_sent(&mut self, route: Route, id: u64) {
        for old in self.draining.iter_mut().filter(|old| old.route == route) {
            old.probes.push(id);
        }
    }

    pub fn on_pong(&mut self, id: u64) {
        self.draining.retain(|old| !old.probes.contains(&id));
    }

    /// How many more packets may be sent.
    pub fn allowance(&self, now: Time) -> usize {
        let left = self.current(now).map(|old| MAX_LEAD.saturating_sub(old.lead));
        left.min().unwrap_or(usize::MAX)
    }

    /// The routes that packets are waiting for.
    pub fn awaited(&self, now: Time) -> Vec<Route> {
        self.current(now).filter(|old| old.lead >= MAX_LEAD).map(|old| old.route).collect()
    }

    fn current(&self, now: Time) -> impl Iterator<Item = &Draining> {
        self.draining.iter().filter(move |old| now < old.until)
    }
}
