//! The odds of port probing, and when it may run.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::time::Duration;

use nodegraft_mesh::birthday::{self, Backoff, RelayedTraffic, Side};
use nodegraft_mesh::features::Features;
use nodegraft_mesh::map::Candidates;
use nodegraft_mesh::nat::Nat;
use nodegraft_mesh::path::PathSelector;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn traffic(at: impl IntoIterator<Item = u64>) -> RelayedTraffic {
    let more = |traffic, now| Some(RelayedTraffic::after(traffic, seconds(now)));
    at.into_iter().fold(None, more).unwrap()
}

#[test]
fn nearly_every_attempt_meets_a_socket_within_its_time() {
    let mut random = fastrand::Rng::with_seed(1);
    let meets = |_: &u32| {
        let open: BTreeSet<_> = (0..birthday::SOCKETS).map(|_| random.u16(1024..)).collect();
        let ports = birthday::ports(&mut random);
        assert_eq!(BTreeSet::from_iter(&ports).len(), 2000);
        ports.iter().any(|port| open.contains(port))
    };
    assert!((0..100).filter(meets).count() >= 99);
    assert!(birthday::PROBE_INTERVAL * 2000 < birthday::ATTEMPT);
}

#[test]
fn only_a_hard_and_an_easy_nat_probe_and_only_if_both_allow_it() {
    let behind = |nat, features| {
        let endpoints = vec!["192.0.2.1:41641".parse().unwrap()];
        Candidates { endpoints, nat, features, hostname: None }
    };
    let (on, off) = (Features::PORT_PROBING, Features::BUILT_IN);
    for (own, theirs, expected) in [
        ((Nat::Hard, on), (Nat::Easy, on), Some(Side::Hard)),
        ((Nat::Easy, on), (Nat::Hard, on), Some(Side::Easy)),
        ((Nat::Hard, on), (Nat::Easy, off), None),
        ((Nat::Hard, off), (Nat::Easy, on), None),
        ((Nat::Hard, on), (Nat::Hard, on), None),
        ((Nat::Easy, on), (Nat::Blocked, on), None),
    ] {
        let pairing = birthday::pairing(&behind(own.0, own.1), &behind(theirs.0, theirs.1));
        assert_eq!(pairing.map(|(side, _)| side), expected, "{own:?} and {theirs:?}");
    }
    let endpoints = vec!["10.0.0.1:41641".parse().unwrap()];
    let private = Candidates { endpoints, ..behind(Nat::Hard, on) };
    assert_eq!(birthday::pairing(&behind(Nat::Easy, on), &private), None);
}

#[test]
fn probing_needs_traffic_that_has_lasted_and_goes_on() {
    assert!(!traffic([0, 1]).calls_for(Side::Hard, seconds(5)));
    assert!(traffic([0, 10]).calls_for(Side::Hard, seconds(21)));
    assert!(!traffic([0, 10]).calls_for(Side::Hard, seconds(22)));
    assert!(!traffic([0, 30, 60]).calls_for(Side::Hard, seconds(60)));

    let mut selector = PathSelector::new(1);
    (0..10).for_each(|now| _ = selector.on_traffic(seconds(now)));
    selector.on_invitation(seconds(10));
    assert!(selector.relayed_traffic(seconds(10)).is_none(), "a probe is no traffic");
}

#[test]
fn the_easy_side_probes_only_while_it_is_invited() {
    let mut relayed = traffic(0..=5);
    assert!(!relayed.calls_for(Side::Easy, seconds(5)));
    relayed.on_invitation(seconds(5));
    assert!(relayed.calls_for(Side::Easy, seconds(6)));
    assert!(!relayed.calls_for(Side::Easy, seconds(7)));
}

#[test]
fn the_pause_doubles_up_to_an_hour_and_a_success_resets_it() {
    for (side, share) in [(Side::Hard, 1), (Side::Easy, 2)] {
        let mut backoff = Backoff::default();
        let mut pause = |found| {
            backoff.on_attempt_ended(Duration::ZERO, side, found);
            (0..).find(|&now| backoff.is_over(seconds(now))).unwrap() * share
        };
        let pauses = Vec::from_iter((0..40).map(|_| pause(false)));
        assert_eq!(pauses[..8], [60, 120, 240, 480, 960, 1920, 3600, 3600]);
        assert_eq!((pauses[39], pause(true)), (3600, 30));
    }
}
