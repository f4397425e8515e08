//! A running hub's change of configuration.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use mesh::frame::Message;
use model::config::HubConfig;
use nodegraft_hub::config_file::ConfigFile;
use serde_json::json;
use tokio::task::spawn_local;

use crate::support::*;

#[test]
fn a_change_that_leaves_the_networks_alone_ends_no_connection() {
    simulate(async {
        let (api, hub) = overlay().await;
        let mut connection = Machine::new("a").join(&api, &hub).await;
        let day = Duration::from_secs(86_400);
        hub.reload(HubConfig { certificate_lifetime: day, ..config() }).await.unwrap();
        connection.listen_for(3).await;

        let enrolled = Machine::new("b").enrol(&api).await;
        let certificate = pki::Certificate::from_der(&enrolled.certificate).unwrap();
        assert!(certificate.not_after < jiff::Timestamp::now() + 2 * day);
    });
}

#[test]
fn a_new_subnet_is_used_at_once_and_connected_nodes_are_welcomed_to_it() {
    simulate(async {
        let api = FakeApi::new();
        let hub = Replica::start(&api, "hub.a", &config_of("10.127.0.0/24", "10.160.0.0/24")).await;
        let (early, late) = (Machine::new("early"), Machine::new("late"));
        let enrolled = early.enrol(&api).await;
        let mut connection = early.attach(&hub, &enrolled).await;
        assert!(answer_to(&api, &late.file(&api)).await.is_err());

        let wider = config_of("10.127.0.0/24", "10.160.0.0/23");
        hub.reload(wider.clone()).await.unwrap();
        advance(1).await;
        assert!(connection.ping().await.is_err());
        let (_, Message::Welcome(welcome)) = early.connect(&hub, &enrolled).await else { panic!() };
        assert_eq!(welcome.network.cidrs, wider.cidrs());
        late.enrol(&api).await;
        assert_eq!(late.pod_cidr(&api).to_string(), "10.160.1.0/24");
    });
}

#[test]
fn what_needs_a_restart_or_would_cut_a_node_off_is_refused_whole() {
    simulate(async {
        let (api, hub) = overlay().await;
        Machine::new("a").enrol(&api).await;
        advance(1).await;
        for (changed, cause) in [
            (HubConfig { tcp_port: 8443, passthrough: true, ..config() }, "spec.listen"),
            (HubConfig { kubeconfig: Some("/other".into()), ..config() }, "spec.cluster"),
            (config_of("10.127.0.0/24", "10.161.0.0/16"), "which a uses"),
        ] {
            assert_contains(hub.reload(changed).await.unwrap_err().cause, cause);
        }
        hub.link.cut();
        let moved = HubConfig { advertise: Some("new.test:443".into()), ..config() };
        hub.reload(moved).await.unwrap_err();
        assert_eq!(*hub.controller.config().current(), config());
    });
}

#[test]
fn a_file_is_applied_when_it_changes_and_a_bad_one_is_reported_until_it_is_mended() {
    simulate(async {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("hub.yaml");
        let write = async |quarantine: &str| {
            let spec = json!({
                "podNetwork": "external", "quarantine": quarantine,
                "subnets": [{"cidr": "10.127.0.0/24", "use": "node"}],
            });
            let file =
                json!({"apiVersion": "nodegraft.io/v1alpha1", "kind": "HubConfig", "spec": spec});
            std::fs::write(&path, file.to_string()).unwrap();
            advance(5).await;
        };
        write("1s").await;
        let file = Rc::new(ConfigFile::new(path.to_str().unwrap()));
        let applied = Rc::new(RefCell::new(Vec::new()));
        let (followed, seen) = (file.clone(), applied.clone());
        spawn_local(async move {
            let apply = async |config: HubConfig| {
                seen.borrow_mut().push(config.quarantine.as_secs());
                Ok(())
            };
            followed.follow(&apply).await
        });

        write("2s").await;
        write("soon").await;
        assert_contains(file.failure().unwrap().one_line(), "keeps its settings");
        assert_contains(file.failure().unwrap().cause, "spec.quarantine");
        write("3s").await;
        assert_eq!(file.failure(), None);
        assert_eq!(*applied.borrow(), [2, 3]);

        assert!(ConfigFile::new("-").reload(&async |_| Ok(())).await.is_err());
    });
}
