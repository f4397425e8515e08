//! A peer moves to another uplink, and its old one stays up.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use nodegraft_mesh::path::{Endpoint, PathSelector, Route, Transport};

#[test]
fn the_new_address_takes_over_although_the_old_one_answers_first() {
    let [old, new] = ["192.0.2.1:41641", "198.51.100.1:41641"]
        .map(|address| Endpoint { address: address.parse().unwrap(), lan: false });
    let mut selector = PathSelector::new(1);
    let mut now = Duration::ZERO;
    for announced in [old, new, old] {
        selector.set_candidates(vec![announced]);
        for _ in 0..20 {
            now += Duration::from_millis(50);
            selector.on_traffic(now);
            selector.tick(now);
            for probe in selector.take_probes() {
                if matches!(probe.to, Route::Direct(_)) {
                    selector.on_pong(now, probe.id);
                }
            }
        }
        assert_eq!(selector.transport(now), Transport::Direct(announced.address));
    }
}
