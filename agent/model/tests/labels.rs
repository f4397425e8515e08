//! Which changes of the Node's labels wait for a drain.
#![allow(clippy::unwrap_used)]

mod support;

use std::collections::BTreeMap;

use nodegraft_model::ledger::Prior;
use nodegraft_model::resource::{Id, Kind};
use nodegraft_model::workload::Workload;
use nodegraft_model::{components, labels};
use support::{World, debian, inputs};

fn map(list: &str) -> BTreeMap<String, String> {
    let pairs = list.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| (key.into(), value.into())).collect()
}

#[test]
fn a_reconcile_changes_only_our_labels_and_gives_back_those_it_took_over() {
    let mut world = World::default();
    world.converge(&inputs(debian(), "  node: {labels: {gone: a, moved: a, taken: a}}\n"));
    let taken = world.ledger.entries.get_mut(&Id::new(Kind::Label, "taken")).unwrap();
    taken.prior = Prior::Label { value: "theirs".into() };

    let edit = inputs(debian(), "  node: {labels: {moved: b, new: c}}\n");
    let now = map("gone=a moved=a taken=a other=x");
    let after = labels::after_reconcile(&now, &components::desire(&edit).unwrap(), &world.ledger);
    assert_eq!(after, map("moved=b new=c taken=theirs other=x"));
}

#[test]
fn only_a_pod_that_fits_now_and_would_not_afterwards_needs_the_drain() {
    let pod = |name: &str, selector| Workload {
        name: name.into(),
        node_selector: map(selector),
        ..Workload::default()
    };
    let pods = [
        pod("db", "zone=a"),
        pod("free", ""),
        pod("unmoved", "tier=1"),
        pod("lost-already", "rack=9"),
        Workload { terminating: true, ..pod("leaving", "zone=a") },
    ];
    let before = map("zone=a tier=1 spare=x");
    assert_eq!(labels::check_pods_fit(&pods, &before, &map("zone=a tier=1")), Ok(()));
    for after in ["tier=1 spare=x", "zone=b tier=1 spare=x"] {
        let cause = labels::check_pods_fit(&pods, &before, &map(after)).unwrap_err().cause;
        assert!(cause.starts_with("it changes zone,") && cause.ends_with(": /db"), "{cause}");
    }
}
