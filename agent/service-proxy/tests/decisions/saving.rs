//! What a node keeps, and how often it writes that.

use std::time::Duration;

use netpol::Name;
use nodegraft_service_proxy::catalog::{Bound, Catalog, Change, MAX_ENTRIES, Service, TooLarge};
use nodegraft_service_proxy::saving::{Fingerprint, Schedule};
use nodegraft_service_proxy::site::{self, Distance, Node};
use serde_json::json;

use crate::shop::*;

const FILE_BYTES: usize = 500_000;

fn fingerprint(catalog: &Catalog) -> Fingerprint {
    Fingerprint::of(catalog, &[net("10.160.0.0/23")], ())
}

fn till(pods: &[&str]) -> Catalog {
    with_till(json!({}), ready(pods))
}

/// The saves in a day in which the catalog goes to and fro each minute, and the schedule after it.
fn a_day_between(catalogs: [Catalog; 2], is_offline: bool) -> (usize, Schedule) {
    let both = catalogs.each_ref().map(fingerprint);
    let (mut saves, mut schedule) = (0, Schedule::new(both[0]));
    for minute in 0..24 * 60 {
        let (now, current) = (Duration::from_secs(minute * 60), both[minute as usize % 2]);
        if schedule.is_due(now, current, is_offline) {
            schedule.record(now, current, FILE_BYTES, is_offline);
            saves += 1;
        }
    }
    (saves, schedule)
}

#[test]
fn endpoints_elsewhere_are_saved_a_few_times_a_day_and_when_the_line_is_cut() {
    let far_churn = || [till(&[OWN, FAR]), till(&[OWN, CLOUD])];
    assert_eq!(a_day_between(far_churn(), false).0, 3);
    assert!((100..=144).contains(&a_day_between(far_churn(), true).0));
    assert_eq!(a_day_between([till(&[OWN]), till(&[OWN])], true).0, 0);
}

#[test]
fn a_pod_of_the_site_that_flaps_does_not_wear_the_disk_out() {
    let (saves, _) = a_day_between([till(&[OWN]), till(&[OWN, PEER])], false);
    assert!((40_000_000..55_000_000).contains(&(saves * FILE_BYTES)), "{saves}");
}

#[test]
fn other_services_that_come_and_go_leave_room_for_the_sites_changes() {
    let mut more = till(&[OWN]);
    add(&mut more, "ci/job", json!({}), ready(&[CLOUD]));
    let (saves, schedule) = a_day_between([till(&[OWN]), more], false);
    assert!(saves > 50);
    assert!(schedule.is_due(Duration::from_secs(86400), fingerprint(&till(&[OWN_TOO])), false));
}

#[test]
fn a_catalog_takes_no_more_than_its_bound() {
    let (mut bound, mut catalog) = (Bound::default(), Catalog::default());
    let half = Service { external_ips: vec![ip(OWN); MAX_ENTRIES / 2], ..Service::default() };
    let mut set = |name, service: Option<&Service>| {
        let change = Change::Service { name: Name::new("shop", name), service: service.cloned() };
        bound.apply(&mut catalog, change)
    };
    assert_eq!([set("a", Some(&half)), set("a", Some(&half))], [Ok(()), Ok(())]);
    assert_eq!(set("b", Some(&half)), Err(TooLarge));
    assert_eq!([set("a", None), set("b", Some(&half))], [Ok(()), Ok(())]);
    assert_eq!(Vec::from_iter(catalog.services.keys().map(Name::name)), ["b"]);
}

#[test]
fn a_zone_tells_the_shop_from_another_with_the_same_lan() {
    let mut endpoints = ready(&[OWN, PEER, FAR]);
    for (endpoint, zone) in endpoints.iter_mut().zip(["shop-1", "shop-1", "shop-2"]) {
        endpoint["zone"] = zone.into();
    }
    let peers = ["far", "idle", "peer"].map(|name| Node {
        name: name.into(),
        address: ip("10.127.0.9"),
        pod_cidr: None,
        shares_lan: true,
        is_online: false,
    });
    let nearest = site::nearest(&with_till(json!({}), endpoints), "own", &peers);
    let named = Vec::from_iter(nearest.iter().map(|(distance, peer)| (*distance, &*peer.name)));
    assert_eq!(named, [(Distance::SameLanAndZone, "peer"), (Distance::Elsewhere, "far")]);
}
