//! What hubs restore after a loss.

use std::collections::BTreeMap;

use cluster::manifest::HUB as MANIFEST;
use cluster::overlay_peers::PeerSpec;
use model::health::Verdict;
use serde_json::json;

use crate::support::*;

const CA_SECRET: &str = "nodegraft-overlay-ca";

/// Enrols `kept` and `revoked`, and gives the records once both backups have them.
async fn populate(api: &FakeApi) -> BTreeMap<String, PeerSpec> {
    Machine::new("kept").enrol(api).await;
    Machine::new("revoked").enrol(api).await;
    api.admin().revoke("revoked").await.unwrap();
    advance(10).await;
    api.peers()
}

fn lose_all_in_the_cluster(api: &FakeApi) {
    api.delete_custom_resources();
    api.delete_all(CONFIG_MAPS);
}

#[test]
fn a_loss_of_the_custom_resources_is_only_an_outage() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut connection = Machine::new("connected").join(&api, &hub).await;
        let before = populate(&api).await;
        connection.ping().await.unwrap();

        api.delete_crds();
        let early = Machine::new("revoked").file(&api);
        assert_eq!(connection.listen_for(30).await, []);
        api.apply_manifest(MANIFEST);
        assert_eq!(connection.listen_for(30).await, []);
        assert_eq!(api.peers(), before);
        assert_contains(answer_to(&api, &early).await.unwrap_err(), "is revoked");
        assert_eq!(api.claims_of("kept").len(), 3);
        assert_eq!(api.claims_of("revoked").len(), 2, "its addresses are still in quarantine");
        assert_eq!(hub.check(&api, "records").await.result, Verdict::Pass);
    });
}

#[test]
fn two_running_replicas_restore_side_by_side() {
    for seed in 0..3 {
        simulate(async {
            let api = FakeApi::seeded(seed);
            let config = config();
            let _hubs = tokio::join!(
                Replica::start(&api, "hub.a", &config),
                Replica::start(&api, "hub.b", &config)
            );
            let before = populate(&api).await;
            lose_all_in_the_cluster(&api);
            advance(30).await;
            assert_eq!(api.peers(), before, "seed {seed}");
        });
    }
}

#[test]
fn either_copy_serves_a_hub_that_was_stopped_during_the_loss() {
    for has_disk in [true, false] {
        simulate(async {
            let (api, hub) = overlay().await;
            let mut before = populate(&api).await;
            let mut stopped = hub.stop().await;
            api.delete_custom_resources();
            if has_disk {
                api.delete_all(CONFIG_MAPS);
            } else {
                stopped.wipe_disk();
            }
            assert_eq!(stopped.check(&api, "records").await.result, Verdict::Fail);

            let hub = stopped.start(&api).await;
            // Without its disk it has a new key.
            before.get_mut("hub.a").unwrap().key = Some(hub.own.key);
            assert_eq!(api.peers(), before);
            assert_contains(Machine::new("revoked").denial(&api).await, "is revoked");
        });
    }
}

#[test]
fn one_deleted_record_stays_deleted() {
    simulate(async {
        let (api, hub) = overlay().await;
        let before = populate(&api).await;
        let connection = Machine::new("deleted").join(&api, &hub).await;
        api.delete(PEERS, "deleted");
        assert!(matches!(
            connection.last_message().await,
            Some(mesh::frame::Message::Refused { .. })
        ));
        advance(120).await;
        assert_eq!(api.peers(), before);
    });
}

#[test]
fn every_kind_of_record_that_was_deleted_during_a_watch_gap_is_forgotten() {
    simulate(async {
        let (api, hub) = overlay().await;
        Replica::start(&api, "hub.b", &config()).await.stop().await;
        api.patch(PEERS, "hub.b", json!({"spec": {"interfaces": ["eni-b"]}}));
        populate(&api).await;
        let peers = hub.controller.peers();
        assert_eq!(peers.hub_interfaces(), ["eni-b".to_owned()].into());
        assert_eq!(peers.revoked().len(), 1);
        assert_eq!(hub.registry.enrolled_count(), 1);

        hub.link.cut();
        advance(1).await;
        ["hub.b", "kept", "revoked"].iter().for_each(|name| api.delete(PEERS, name));
        advance(10).await;
        assert_eq!(peers.hub_names().len(), 2, "it has heard of the deletion through the gap");
        hub.link.restore();
        advance(10).await;
        assert_eq!(peers.hub_names(), ["hub.a"]);
        assert!(peers.hub_interfaces().is_empty());
        assert!(peers.revoked().is_empty());
        assert_eq!(hub.registry.enrolled_count(), 0);
    });
}

#[test]
fn a_replica_with_an_old_backup_undoes_no_revocation() {
    simulate(async {
        let (api, hub) = overlay().await;
        Machine::new("revoked").enrol(&api).await;
        let stale = Replica::start(&api, "hub.b", &config()).await.stop().await;
        let before = populate(&api).await;
        let current = hub.stop().await;
        lose_all_in_the_cluster(&api);

        let stale = stale.start(&api).await;
        assert!(!api.peers().contains_key("kept"));
        advance(10).await;
        stale.stop().await;
        let _hub = current.start(&api).await;
        assert_eq!(api.peers(), before);
    });
}

#[test]
fn a_replica_with_no_backup_that_starts_first_erases_nothing() {
    simulate(async {
        let (api, hub) = overlay().await;
        let before = populate(&api).await;
        let stopped = hub.stop().await;
        lose_all_in_the_cluster(&api);
        let _empty = Replica::start(&api, "hub.b", &config()).await;
        advance(10).await;
        assert_eq!(stopped.check(&api, "records").await.result, Verdict::Fail);

        let hub = stopped.start(&api).await;
        let mut after = api.peers();
        after.remove("hub.b").unwrap();
        assert_eq!(after, before);
        assert_contains(Machine::new("revoked").denial(&api).await, "is revoked");
        assert_eq!(hub.check(&api, "records").await.result, Verdict::Pass);
    });
}

#[test]
fn an_etcd_restore_undoes_no_revocation_and_frees_no_cidr() {
    for is_running in [true, false] {
        simulate(async {
            let (api, hub) = overlay().await;
            Machine::new("revoked").enrol(&api).await;
            advance(10).await;
            let snapshot = api.snapshot_etcd();
            let before = populate(&api).await;

            let hub = if is_running {
                api.restore_etcd(snapshot);
                hub
            } else {
                let stopped = hub.stop().await;
                api.restore_etcd(snapshot);
                stopped.start(&api).await
            };
            eventually("the records as they were", || api.peers() == before).await;
            assert_contains(Machine::new("revoked").denial(&api).await, "is revoked");
            assert_eq!(api.claims_of("kept").len(), 3);
            assert_eq!(hub.check(&api, "records").await.result, Verdict::Pass);
        });
    }
}

#[test]
fn a_revocation_with_no_hub_running_outlasts_a_loss() {
    simulate(async {
        let (api, hub) = overlay().await;
        populate(&api).await;
        let stopped = hub.stop().await;
        api.admin().remove("kept").await.unwrap();
        api.delete_custom_resources();
        let _hub = stopped.start(&api).await;
        assert!(api.peers()["kept"].revoked);
    });
}

#[test]
fn a_restored_tombstone_spares_an_older_node_for_an_hour() {
    simulate(async {
        let (api, hub) = overlay().await;
        populate(&api).await;
        let stopped = hub.stop().await;
        api.create(
            NODES,
            json!({"metadata": {"name": "revoked", "creationTimestamp": minutes_ago(90)}}),
        );
        lose_all_in_the_cluster(&api);
        let _hub = stopped.start(&api).await;
        advance(30).await;
        assert!(api.has_node("revoked"));

        api.patch(PEERS, "revoked", json!({"metadata": {"creationTimestamp": minutes_ago(61)}}));
        eventually("the Node's deletion", || !api.has_node("revoked")).await;
    });
}

#[test]
fn the_ca_secret_is_restored_by_a_running_hub_and_by_one_that_starts() {
    simulate(async {
        let (api, hub) = overlay().await;
        let data = || api.get(SECRETS, CA_SECRET).map(|mut secret| secret["data"].take());
        let before = data();
        let ca = Machine::new("a").enrol(&api).await.ca;
        assert_eq!(hub.check(&api, "ca-secret").await.result, Verdict::Pass);

        api.delete(SECRETS, CA_SECRET);
        eventually("the Secret", || data() == before).await;
        assert_contains(hub.check(&api, "ca-secret").await.detail, "put it back");

        let stopped = hub.stop().await;
        api.delete(SECRETS, CA_SECRET);
        let check = stopped.check(&api, "ca-secret").await;
        assert_eq!(check.result, Verdict::Fail);
        assert_contains(check.detail, "is missing");
        let _hub = stopped.start(&api).await;
        assert_eq!(data(), before);
        assert_eq!(Machine::new("a").enrol(&api).await.ca, ca);
    });
}

#[test]
fn a_new_replica_waits_for_another_to_restore_the_ca() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let before = api.get(SECRETS, CA_SECRET).unwrap();
        api.delete(SECRETS, CA_SECRET);
        let _new = Replica::start(&api, "hub.b", &config()).await;
        assert_eq!(api.get(SECRETS, CA_SECRET).unwrap()["data"], before["data"]);
    });
}

#[test]
fn a_hub_restores_nothing_into_another_cluster() {
    simulate(async {
        let (api, hub) = overlay().await;
        populate(&api).await;
        let old_secret = api.get(SECRETS, CA_SECRET).unwrap();
        let stopped = hub.stop().await;
        api.reset();
        let kept = stopped.state_dir.path().join("ca.json.nodegraft-kept-1");
        let hub = stopped.start(&api).await;
        assert_eq!(api.peers().into_keys().collect::<Vec<_>>(), ["hub.a"]);
        assert_ne!(api.get(SECRETS, CA_SECRET).unwrap()["data"], old_secret["data"]);
        assert!(kept.exists());

        populate(&api).await;
        api.reset();
        assert_contains(hub.until_it_fails().await.what, "another cluster now answers");
        assert!(api.peers().is_empty() && api.list(SECRETS).is_empty());
    });
}

#[test]
fn with_no_uid_to_go_by_files_serve_only_the_address_that_they_were_written_for() {
    for (endpoint, is_restored) in
        [("https://API.test:443/", true), ("https://api.test:6443", false)]
    {
        simulate(async {
            let (api, hub) = overlay().await;
            populate(&api).await;
            let mut stopped = hub.stop().await;
            lose_all_in_the_cluster(&api);
            api.forbid("namespaces");
            stopped.endpoint = endpoint;
            let _hub = stopped.start(&api).await;
            assert_eq!(api.peers().contains_key("kept"), is_restored, "{endpoint}");
        });
    }
}

#[test]
fn with_the_first_releases_manifest_a_hub_does_all_that_it_did() {
    simulate(async {
        let api = FakeApi::new();
        api.apply_manifest(FIRST_MANIFEST);
        let hub = Replica::start(&api, "hub.a", &config()).await;
        Machine::new("connected").join(&api, &hub).await;
        let before = populate(&api).await;
        api.delete_crds();
        api.apply_manifest(FIRST_MANIFEST);
        eventually("the records as they were", || api.peers() == before).await;

        advance(2).await;
        api.create(
            NODES,
            json!({"metadata": {"name": "revoked", "creationTimestamp": minutes_ago(-1)}}),
        );
        advance(30).await;
        assert!(api.has_node("revoked"));
        api.apply_manifest(MANIFEST);
        eventually("the use of the new permission", || !api.has_node("revoked")).await;
    });
}
