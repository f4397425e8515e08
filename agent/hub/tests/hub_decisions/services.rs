//! The nodes' connections for the cluster's Services.

use mesh::frame::Message;
use netpol::Name;
use overlay::lines;
use serde_json::json;
use service_proxy::catalog::Change;
use tokio::io::BufReader;

use crate::support::*;

/// Fails with the hub's reason.
async fn subscribe(api: &FakeApi, hub: &Replica) -> Result<BufReader<RawStream>, String> {
    let machine = Machine::new("a");
    let (mut connection, _) = machine.connect(hub, &machine.enrol(api).await).await;
    connection.send(Message::Services).await;
    match connection.message().await.unwrap() {
        Message::Refused { reason, .. } => return Err(reason),
        answer => assert_eq!(answer, Message::Services),
    }
    let mut stream = BufReader::new(connection.into_stream());
    lines::write(&mut stream, None::<&()>).await.unwrap();
    Ok(stream)
}

/// `None` if the hub had nothing to say until its next keepalive.
async fn next(stream: &mut BufReader<RawStream>) -> Option<Change> {
    lines::read(stream, 1 << 20).await.unwrap()
}

#[test]
fn a_node_gets_all_services_and_then_only_the_changes_that_matter() {
    simulate(async {
        let (api, hub) = overlay().await;
        let metadata = json!({"namespace": "shop", "name": "till"});
        api.create("services", json!({"metadata": metadata, "spec": {"clusterIP": "172.20.0.7"}}));
        let mut stream = subscribe(&api, &hub).await.unwrap();
        let till = Name::new("shop", "till");
        let first = next(&mut stream).await;
        assert!(matches!(first, Some(Change::Service { name, service: Some(_) }) if name == till));
        assert_eq!(next(&mut stream).await, Some(Change::Synced));

        api.patch("services", "till", json!({"metadata": {"annotations": {"note": "x"}}}));
        assert_eq!(next(&mut stream).await, None);
        let labels = json!({"kubernetes.io/service-name": "till"});
        let metadata = json!({"namespace": "shop", "name": "till-1", "labels": labels});
        let endpoints = json!([{"addresses": ["10.0.0.9"]}]);
        let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints});
        api.create("endpointslices", slice);
        let added = next(&mut stream).await;
        assert!(matches!(added, Some(Change::Slice { slice: Some(it), .. }) if it.service == till));
        api.delete("services", "till");
        assert_eq!(next(&mut stream).await, Some(Change::Service { name: till, service: None }));
    });
}

#[test]
fn a_hub_that_may_not_list_endpoints_says_so_and_sends_no_part() {
    simulate(async {
        let (api, hub) = overlay().await;
        // It has not begun to watch them, or its watch would outlast this.
        api.forbid("endpointslices");
        let reason = subscribe(&api, &hub).await.err().unwrap();
        assert_contains(reason, "it cannot watch endpointslices");
    });
}

#[test]
fn a_node_hears_of_a_service_that_is_made_after_etcd_is_restored() {
    simulate(async {
        let (api, hub) = overlay().await;
        hub.controller.services().want();
        roll_etcd_back(&api).await;
        let metadata = json!({"namespace": "shop", "name": "till"});
        api.create("services", json!({"metadata": metadata, "spec": {"clusterIP": "172.20.0.7"}}));
        let first = next(&mut subscribe(&api, &hub).await.unwrap()).await;
        let till = Name::new("shop", "till");
        assert!(matches!(first, Some(Change::Service { name, service: Some(_) }) if name == till));
    });
}
