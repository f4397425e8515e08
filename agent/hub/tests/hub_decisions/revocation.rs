//! `hub revoke`, `hub allow` and `remove --node`, as the hub and its nodes see them.

use cluster::overlay_peers::{Lookup, PeerState};
use mesh::frame::{Exclusion, Message};
use serde_json::json;

use crate::support::*;

#[track_caller]
fn exclusion_in(answer: Message) -> Option<Exclusion> {
    match answer {
        Message::Refused { exclusion, .. } => exclusion,
        other => panic!("{other:?} is no refusal"),
    }
}

async fn state_of(api: &FakeApi, name: &str) -> PeerState {
    let summaries = api.admin().summaries().await.unwrap();
    summaries.into_iter().find(|peer| peer.name == name).unwrap().state
}

#[test]
fn a_revoked_certificate_stays_useless_once_the_name_has_a_new_key() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let connection = machine.attach(&hub, &enrolled).await;
        let mut bystander = Machine::new("b").join(&api, &hub).await;
        assert_eq!(state_of(&api, "a").await, PeerState::Enrolled);

        api.admin().revoke("a").await.unwrap();
        let refusal = Message::Refused { reason: "a is revoked".into(), exclusion: None };
        assert_eq!(connection.last_message().await, Some(refusal));
        assert_eq!(
            bystander.ping().await.unwrap(),
            [Message::Gone { address: machine.address(&api) }]
        );
        assert_eq!(
            exclusion_in(machine.connect(&hub, &enrolled).await.1),
            Some(Exclusion::Revoked)
        );
        assert_contains(machine.denial(&api).await, "a is revoked");
        assert_eq!(state_of(&api, "a").await, PeerState::Revoked);

        api.admin().allow("a").await.unwrap();
        assert_eq!(state_of(&api, "a").await, PeerState::Allowed);
        Machine::new("a").join(&api, &hub).await;
        assert_eq!(exclusion_in(machine.connect(&hub, &enrolled).await.1), None);
    });
}

#[test]
fn a_removed_machine_stays_out_when_its_name_is_allowed_again_and_its_successor_leaves() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        api.admin().remove("a").await.unwrap();
        api.admin().allow("a").await.unwrap();
        assert_contains(machine.denial(&api).await, "was removed as a");

        let mut successor = Machine::new("a").join(&api, &hub).await;
        successor.send(Message::Leave).await;
        successor.last_message().await;
        assert_eq!(api.peers()["a"].key, None);
        assert_contains(machine.denial(&api).await, "was removed as a");
        assert_eq!(
            exclusion_in(machine.connect(&hub, &enrolled).await.1),
            Some(Exclusion::Removed)
        );
    });
}

#[test]
fn a_hub_that_cannot_ask_the_cluster_tells_no_machine_to_stop() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        api.admin().remove("a").await.unwrap();
        advance(1).await;
        hub.link.cut();
        assert_eq!(exclusion_in(machine.connect(&hub, &enrolled).await.1), None);
    });
}

#[test]
fn only_a_node_that_registers_after_the_revocation_is_deleted() {
    simulate(async {
        let (api, _hub) = overlay().await;
        api.register_node("a");
        Machine::new("a").enrol(&api).await;
        api.admin().revoke("a").await.unwrap();
        advance(30).await;
        assert!(api.has_node("a"));

        api.delete(NODES, "a");
        api.register_node("a");
        eventually("the Node's deletion", || !api.has_node("a")).await;

        api.admin().allow("a").await.unwrap();
        api.register_node("a");
        advance(30).await;
        assert!(api.has_node("a"));
    });
}

#[test]
fn a_node_with_a_revoked_hubs_name_is_not_deleted() {
    simulate(async {
        let (api, _hub) = overlay().await;
        Replica::start(&api, "hub.b", &config()).await.stop().await;
        api.admin().revoke("hub.b").await.unwrap();
        api.register_node("hub.b");
        advance(30).await;
        assert!(api.has_node("hub.b"));
    });
}

#[test]
fn a_revocation_by_the_first_release_spares_the_node_that_is_there() {
    simulate(async {
        let (api, _hub) = overlay().await;
        api.register_node("a");
        Machine::new("a").enrol(&api).await;
        api.patch(PEERS, "a", json!({"spec": {"revoked": true, "key": null, "tlsKey": null}}));
        advance(30).await;
        assert!(api.has_node("a"));
        api.delete(NODES, "a");
        api.register_node("a");
        eventually("the next Node's deletion", || !api.has_node("a")).await;
    });
}

#[test]
fn a_lookup_tells_a_node_from_a_hub_an_unknown_name_and_a_loss() {
    simulate(async {
        let api = FakeApi::new();
        let admin = api.admin();
        assert_eq!(admin.look_up("a").await, Ok(Lookup::NoHub));
        let hub = Replica::start(&api, "hub.a", &config()).await;
        assert_eq!(admin.look_up("a").await, Ok(Lookup::Unknown));
        assert_contains(admin.revoke("a").await.unwrap_err().what, "there is no peer");
        assert_contains(admin.look_up("hub.a").await.unwrap_err().what, "is not a node");
        Machine::new("a").enrol(&api).await;
        assert_eq!(admin.look_up("a").await, Ok(Lookup::Node));

        advance(5).await;
        hub.stop().await;
        api.delete_crds();
        assert_eq!(admin.look_up("a").await, Ok(Lookup::Lost));
    });
}

#[test]
fn a_revocation_that_races_with_an_enrolment_holds() {
    for seed in 0..8 {
        simulate(async {
            let api = FakeApi::seeded(seed);
            let _hub = Replica::start(&api, "hub.a", &config()).await;
            Machine::new("a").file(&api);
            tokio::time::sleep(std::time::Duration::from_millis(seed * 15)).await;
            api.admin().remove("a").await.unwrap();
            advance(10).await;
            let record = &api.peers()["a"];
            assert!(record.revoked && record.key.is_none(), "seed {seed}: {record:?}");
        });
    }
}
