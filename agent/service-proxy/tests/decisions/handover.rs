//! When kube-proxy gets the Services back.

use std::time::Duration;

use nodegraft_service_proxy::handover::{ProxyMetrics, Signs};

fn metrics(last_queued: f64, last_synced: f64) -> Option<ProxyMetrics> {
    Some(ProxyMetrics { last_queued, last_synced })
}

/// The outage began at 100.
fn synced() -> Signs {
    Signs {
        outage_began: 100.0,
        answered_for: Duration::ZERO,
        metrics: metrics(200.0, 201.0),
        has_rules: false,
        has_had_rules: true,
        is_catalog_current: true,
        has_catalog_changed: true,
        overrules_readiness: false,
    }
}

fn due_after(signs: Signs) -> u64 {
    let is_due =
        |&seconds: &u64| Signs { answered_for: Duration::from_secs(seconds), ..signs }.is_due();
    (0..3600).find(is_due).unwrap()
}

#[test]
fn rules_that_were_only_written_again_are_no_sync() {
    assert_eq!(due_after(synced()), 0);
    let unheard = Signs { metrics: metrics(50.0, 201.0), ..synced() };
    assert_eq!(due_after(unheard), 90);
    assert_eq!(due_after(Signs { has_catalog_changed: false, ..unheard }), 0);
    assert_eq!(due_after(Signs { metrics: metrics(202.0, 201.0), ..synced() }), 90);
}

#[test]
fn the_table_stays_until_the_sites_pods_are_known_to_be_ready_again() {
    assert_eq!(due_after(Signs { overrules_readiness: true, ..synced() }), 90);
    assert_eq!(due_after(Signs { is_catalog_current: false, ..synced() }), 90);
}

#[test]
fn a_kube_proxy_that_has_yet_to_start_is_waited_for_longer_than_another_proxy() {
    let silent = Signs { metrics: None, ..synced() };
    assert_eq!(due_after(silent), 600);
    assert_eq!(due_after(Signs { metrics: metrics(0.0, 0.0), ..synced() }), 600);
    assert_eq!(due_after(Signs { has_rules: true, ..silent }), 90);
    assert_eq!(due_after(Signs { has_had_rules: false, ..silent }), 90);
}

#[test]
fn the_metrics_are_read_with_and_without_ip_families() {
    let text = |labels: &str, queued: &str, synced: &str| {
        format!(
            "# TYPE kubeproxy_sync_proxy_rules_last_timestamp_seconds gauge\n\
             kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{labels} {queued}\n\
             kubeproxy_sync_proxy_rules_last_timestamp_seconds{labels} {synced}\n"
        )
    };
    assert_eq!(ProxyMetrics::parse(&text("", "1.5e+09", "0")), metrics(1.5e9, 0.0));
    let both = text("{ip_family=\"IPv6\"}", "1", "2") + &text("{ip_family=\"IPv4\"}", "3", "4");
    assert_eq!(ProxyMetrics::parse(&both), metrics(3.0, 4.0));
    assert_eq!(ProxyMetrics::parse("up 1\n"), None);
}
