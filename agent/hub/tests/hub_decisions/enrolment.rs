//! Who the hub enrols, and under what name and key.

use k8s_openapi::ByteString;
use mesh::map::Role;
use model::Digest;
use nodegraft_hub::control::ca::subject_of;
use rcgen::PublicKeyData;
use serde_json::json;

use crate::support::*;

#[test]
fn a_node_gets_a_record_and_a_certificate_for_its_own_key() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let machine = Machine::new("a");
        let enrolled = machine.enrol(&api).await;
        let tls_key = Digest::of(machine.tls_key.der_bytes());
        assert_eq!(subject_of(&enrolled.certificate), Some(("a".into(), tls_key.clone())));

        let record = &api.peers()["a"];
        assert_eq!(record.role, Role::Node);
        assert_eq!(record.key, Some(machine.wireguard_key));
        assert_eq!(record.tls_key, Some(tls_key));
        assert!(config().node_subnets[0].cidr.contains(&machine.address(&api)));
        assert!(config().pod_subnets[0].cidr.contains(&machine.pod_cidr(&api)));
        assert_eq!(api.claims_of("a").len(), 3);
    });
}

#[test]
fn a_name_keeps_its_addresses_with_the_same_keys_and_with_new_ones() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let machine = Machine::new("a");
        machine.enrol(&api).await;
        let before = api.peers();
        machine.enrol(&api).await;
        assert_eq!(api.peers(), before);

        let successor = Machine::new("a");
        successor.enrol(&api).await;
        assert_eq!(api.peers()["a"].key, Some(successor.wireguard_key));
        assert_eq!(api.peers()["a"].cidrs(), before["a"].cidrs());
    });
}

#[test]
fn with_an_external_pod_network_a_node_gets_no_pod_cidr() {
    simulate(async {
        let api = FakeApi::new();
        let spec = json!({"podNetwork": "external", "subnets": [{"cidr": "10.127.0.0/24", "use": "node"}]});
        let _hub = Replica::start(&api, "hub.a", &config_with(spec)).await;
        Machine::new("a").enrol(&api).await;
        assert_eq!(api.peers()["a"].pod_cidr, None);
    });
}

#[test]
fn the_name_is_the_requesters_whatever_the_subject_says() {
    simulate(async {
        let (api, _hub) = overlay().await;
        Machine::new("other").enrol(&api).await;
        let before = api.peers()["other"].clone();
        let machine = Machine::new("a");
        let request = machine.request_with("other", &machine.wireguard_key.to_string());
        let csr = machine
            .file_edited(&api, |csr| csr["spec"]["request"] = json!(ByteString(request.into())));
        let enrolled = answer_to(&api, &csr).await.unwrap();
        assert_eq!(subject_of(&enrolled.certificate).unwrap().0, "a");
        assert_eq!(api.peers()["other"], before);
    });
}

#[test]
fn only_a_node_is_enrolled() {
    simulate(async {
        let (api, _hub) = overlay().await;
        for (user, group) in [
            ("system:bootstrap:abcdef", "system:bootstrappers:lab"),
            ("system:node:a", "system:bootstrappers:lab"),
            ("a", "system:masters"),
            ("a", "system:nodes"),
        ] {
            let csr = Machine::new("a").file_edited(&api, |csr| {
                csr["spec"]["username"] = json!(user);
                csr["spec"]["groups"] = json!([group]);
            });
            assert_contains(answer_to(&api, &csr).await.unwrap_err(), "only a node may enrol");
        }
        assert_eq!(api.peers().len(), 1);
    });
}

#[test]
fn a_malformed_request_is_denied() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let machine = Machine::new("a");
        let bad_keys = [String::new(), "00".repeat(31), "zz".repeat(32), "11".repeat(33)];
        let mut requests = bad_keys.map(|key| machine.request_with("a", &key)).to_vec();
        for allocation in [json!({"pool": {"name": "../x"}}), json!({"capacity": 7})] {
            requests
                .push(machine.clone().asking_for(allocation).request_with("a", &"11".repeat(32)));
        }
        requests.push("not PEM".into());
        for request in requests {
            let csr = machine.file_edited(&api, |csr| {
                csr["spec"]["request"] = json!(ByteString(request.into()))
            });
            assert_contains(
                answer_to(&api, &csr).await.unwrap_err(),
                "no WireGuard key, or is malformed",
            );
        }
        assert_eq!(api.peers().len(), 1);
    });
}

#[test]
fn a_node_cannot_take_the_name_of_a_hub() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let before = api.peers();
        assert_contains(Machine::new("hub.a").denial(&api).await, "cannot share the name");
        assert_eq!(api.peers(), before);
    });
}

#[test]
fn a_key_that_another_name_holds_is_denied() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let owner = Machine::new("owner");
        owner.enrol(&api).await;
        let copy = Machine { wireguard_key: owner.wireguard_key, ..Machine::new("copy") };
        assert_contains(copy.denial(&api).await, "another name holds this WireGuard key");
        assert!(!api.peers().contains_key("copy"));
    });
}

#[test]
fn a_connected_name_gets_no_new_key_until_its_machine_has_left() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("a");
        let mut connection = machine.join(&api, &hub).await;
        assert_contains(Machine::new("a").denial(&api).await, "other keys is connected as a");
        machine.enrol(&api).await;
        connection.ping().await.unwrap();

        drop(connection);
        advance(1).await;
        Machine::new("a").enrol(&api).await;
    });
}

#[test]
fn an_old_csr_and_another_signers_are_left_alone() {
    simulate(async {
        let (api, _hub) = overlay().await;
        let csrs = [
            Machine::new("old")
                .file_edited(&api, |csr| csr["metadata"]["creationTimestamp"] = minutes_ago(6)),
            Machine::new("other")
                .file_edited(&api, |csr| csr["spec"]["signerName"] = json!("example.com/x")),
        ];
        advance(30).await;
        for csr in csrs {
            assert!(api.get(CSRS, &csr).unwrap()["status"].is_null());
        }
        assert_eq!(api.peers().len(), 1);
    });
}

#[test]
fn an_approval_by_somebody_else_gets_no_certificate_for_a_revoked_name() {
    simulate(async {
        let (api, _hub) = overlay().await;
        api.admin().remove("a").await.unwrap();
        let approved = json!({"conditions": [{"type": "Approved", "status": "True"}]});
        let csr = Machine::new("a").file_edited(&api, |csr| csr["status"] = approved);
        advance(30).await;
        assert!(api.get(CSRS, &csr).unwrap()["status"]["certificate"].is_null());
        assert_eq!(api.peers()["a"].key, None);
    });
}

#[test]
fn a_csr_from_an_outage_is_answered_afterwards() {
    simulate(async {
        let (api, hub) = overlay().await;
        hub.link.cut();
        let csr = Machine::new("a").file(&api);
        advance(100).await;
        hub.link.restore();
        let took = eventually("its record", || api.peers().contains_key("a")).await;
        assert!(took.as_secs() < 10, "{took:?}");
        answer_to(&api, &csr).await.unwrap();
    });
}
