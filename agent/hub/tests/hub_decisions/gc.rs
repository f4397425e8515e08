//! What is collected, and when.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

fn is_in_quarantine(claim: &Value) -> bool {
    claim["spec"]["freedAt"].is_string()
}

#[test]
fn a_peer_with_neither_node_nor_connection_is_forgotten_after_ten_minutes() {
    simulate(async {
        let (api, hub) = overlay().await;
        Machine::new("orphan").enrol(&api).await;
        Machine::new("switched-off").enrol(&api).await;
        api.register_node("switched-off");
        let mut connection = Machine::new("connected").join(&api, &hub).await;

        connection.listen_for(590).await;
        assert!(api.peers().contains_key("orphan"));
        connection.listen_for(120).await;
        assert_eq!(
            api.peers().into_keys().collect::<Vec<_>>(),
            ["connected", "hub.a", "switched-off"]
        );
        assert_eq!(
            api.claims_of("orphan").iter().filter(|claim| is_in_quarantine(claim)).count(),
            3
        );
        assert!(!api.claims_of("switched-off").iter().any(is_in_quarantine));
    });
}

#[test]
fn a_claim_is_deleted_at_the_end_of_its_quarantine_and_not_before() {
    simulate(async {
        let (api, _hub) = overlay().await;
        Machine::new("a").enrol(&api).await;
        api.admin().revoke("a").await.unwrap();
        advance(40).await;
        api.age_quarantines(24 * 60 - 10);
        advance(40).await;
        assert_eq!(api.claims_of("a").len(), 3);
        api.age_quarantines(24 * 60 + 1);
        eventually("the quarantine to end", || api.claims_of("a").is_empty()).await;
        assert_eq!(api.claims_of("hub.a").len(), 2);
    });
}

#[test]
fn a_revoked_names_cidr_is_freed_only_once_its_node_is_gone() {
    simulate(async {
        let api = FakeApi::new();
        let mut config = config_of("10.127.0.0/24", "10.160.0.0/24");
        config.quarantine = Duration::from_secs(600);
        let _hub = Replica::start(&api, "hub.a", &config).await;
        api.register_node("a");
        Machine::new("a").enrol(&api).await;
        api.admin().revoke("a").await.unwrap();
        let pass_a_quarantine = async || {
            advance(40).await;
            api.age_quarantines(11);
            advance(40).await;
        };

        pass_a_quarantine().await;
        assert_contains(Machine::new("b").denial(&api).await, "is full");
        api.delete(NODES, "a");
        pass_a_quarantine().await;
        Machine::new("b").enrol(&api).await;
    });
}

#[test]
fn a_name_that_comes_back_takes_its_cidrs_out_of_quarantine() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let machine = Machine::new("a");
        machine.enrol(&api).await;
        let before = api.peers()["a"].cidrs();
        api.admin().revoke("a").await.unwrap();
        eventually("a quarantine", || api.claims_of("a").iter().all(is_in_quarantine)).await;
        api.admin().allow("a").await.unwrap();
        machine.enrol(&api).await;
        assert_eq!(api.peers()["a"].cidrs(), before);
        assert!(!api.claims_of("a").iter().any(is_in_quarantine));
    });
}

#[test]
fn nothing_is_collected_while_the_records_are_lost() {
    simulate(async {
        let (api, _hub) = overlay().await;
        Machine::new("a").enrol(&api).await;
        // The hub can read the empty list, and cannot restore.
        api.apply_manifest(
            &cluster::manifest::HUB
                .replace("[get, list, watch, create, update, delete]", "[get, list, watch]"),
        );
        api.delete_all(PEERS);
        advance(100).await;
        assert!(api.peers().is_empty());
        assert!(!api.list(CLAIMS).iter().any(is_in_quarantine));
    });
}

#[test]
fn the_claims_of_the_first_release_get_their_labels() {
    simulate(async {
        let (api, _hub) = overlay().await;
        Machine::new("a").enrol(&api).await;
        api.register_node("a");
        let labels =
            || Vec::from_iter(api.claims_of("a").iter().map(|it| it["metadata"]["labels"].clone()));
        let before = labels();
        for claim in api.claims_of("a") {
            let name = claim["metadata"]["name"].as_str().unwrap();
            api.patch("overlayclaims", name, json!({"metadata": {"labels": null}}));
        }
        assert_ne!(labels(), before);
        eventually("the labels", || labels() == before).await;
    });
}
