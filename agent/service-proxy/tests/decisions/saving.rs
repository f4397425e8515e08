//! What a node keeps, and how often it writes that.

use std::net::Ipv4Addr;
use std::time::Duration;

use netpol::Name;
use nodegraft_service_proxy::catalog::{Bound, Catalog, Change, MAX_ENTRIES, Service, TooLarge};
use nodegraft_service_proxy::saving::{Budget, Fingerprint, Schedule};
use nodegraft_service_proxy::site::{self, Distance, Node};
use nodegraft_service_proxy::site_part::SitePart;
use serde_json::json;

use crate::shop::*;

const FILE_BYTES: usize = 500_000;

fn site_part(catalog: &Catalog, cluster_dns: &[Ipv4Addr]) -> SitePart {
    SitePart::of(catalog, &[net("10.160.0.0/23")], cluster_dns)
}

fn till(pods: &[&str]) -> Catalog {
    with_till(json!({}), ready(pods))
}

/// The saves in a day in which the catalog goes to and fro each minute.
fn a_day_between(catalogs: [Catalog; 2], is_offline: bool) -> usize {
    let both = catalogs.each_ref().map(Fingerprint::of);
    let (mut saves, mut schedule) = (0, Schedule::new(both[0]));
    for minute in 0..24 * 60 {
        let (now, current) = (Duration::from_secs(minute * 60), both[minute as usize % 2]);
        if schedule.is_due(now, current, is_offline) {
            schedule.record(now, current, FILE_BYTES, is_offline);
            saves += 1;
        }
    }
    saves
}

#[test]
fn endpoints_elsewhere_are_saved_a_few_times_a_day_and_when_the_line_is_cut() {
    let far_churn = || [till(&[OWN, FAR]), till(&[OWN, CLOUD])];
    assert_eq!(a_day_between(far_churn(), false), 3);
    assert!((100..=144).contains(&a_day_between(far_churn(), true)));
    assert_eq!(a_day_between([till(&[OWN]), till(&[OWN])], true), 0);
}

#[test]
fn a_pod_of_the_site_that_flaps_is_saved_often_and_does_not_wear_the_disk_out() {
    let mut budget = Budget::default();
    let mut saves = 0;
    for now in (0..86400).map(Duration::from_secs) {
        if budget.allows_write(now) {
            budget.spend(now, 4000);
            saves += 1;
        }
    }
    assert!((1200..1300).contains(&saves), "{saves}");
}

#[test]
fn services_that_come_and_go_do_not_wear_the_disk_out() {
    let mut more = till(&[OWN]);
    add(&mut more, "ci/job", json!({}), ready(&[CLOUD]));
    let saves = a_day_between([till(&[OWN]), more], false);
    assert!((20_000_000..28_000_000).contains(&(saves * FILE_BYTES)), "{saves}");
}

#[test]
fn the_sites_part_changes_only_with_the_site_and_brings_an_old_catalog_up_to_date() {
    assert_eq!(site_part(&till(&[OWN, FAR]), &[]), site_part(&till(&[OWN, CLOUD]), &[]));
    let mut old = till(&[OWN, FAR]);
    site_part(&till(&[PEER, CLOUD]), &[]).lay_over(&mut old);
    assert_eq!(old, till(&[PEER, FAR]));

    let mut none = Catalog::default();
    site_part(&till(&[PEER, CLOUD]), &[]).lay_over(&mut none);
    assert_eq!(none, till(&[PEER]));
}

#[test]
fn the_clusters_dns_is_in_the_sites_part_wherever_it_runs() {
    let (mut old, new) = (till(&[FAR]), till(&[CLOUD]));
    let address = Vec::from_iter(new.services.values().flat_map(|service| service.cluster_ip));
    site_part(&new, &address).lay_over(&mut old);
    assert_eq!(old, new);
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
    });
    let nearest = site::nearest(&with_till(json!({}), endpoints), "own", &peers);
    let named = Vec::from_iter(nearest.iter().map(|(distance, peer)| (*distance, &*peer.name)));
    assert_eq!(named, [(Distance::SameLanAndZone, "peer"), (Distance::Elsewhere, "far")]);
}
