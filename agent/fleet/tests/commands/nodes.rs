//! `nodes`.

use cluster::machine_info::HOSTNAME;
use cluster::node_report::REPORT;
use model::health::CONDITION;
use model::rollout::{PROGRESS, REQUEST};
use nodegraft_fleet::nodes;
use serde_json::{Value, json};

use crate::fake::{FakeCluster, FakeNode, NOON};

const LATER: &str = "2027-01-01T12:04:00.000000Z";

async fn row(node: FakeNode) -> Value {
    json!(nodes::list(&FakeCluster::of([node]).admin(), "").await.unwrap().nodes[0])
}

fn reporting(report: Value) -> FakeNode {
    let mut node = FakeNode::new(&[]);
    node.annotate(REPORT, Some(&report.to_string()));
    node
}

fn changed(mut node: FakeNode, change: impl FnOnce(&mut FakeNode)) -> FakeNode {
    change(&mut node);
    node
}

#[tokio::test]
async fn a_row_has_what_the_node_says() {
    let mut node = reporting(json!({"overlay": {"nat": "hard", "relayed": 2}}));
    node.object["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": "shop-1"});
    node.set_state(json!({"rebootNeeded": ["a newer kernel"]}));
    node.annotate(PROGRESS, Some(r#"{"phase": "draining", "message": "a budget"}"#));
    let expected = json!({
        "name": "n0", "hostname": "host-n0", "zone": "shop-1", "status": "Ready", "healthy": true,
        "problem": null, "last_seen": NOON, "kubelet": "1.33.4", "agent": "0.2.0", "nat": "hard",
        "relayed_peers": 2, "reboot_needed": true,
        "rollout": {"phase": "draining", "message": "a budget"},
    });
    assert_eq!(row(node).await, expected);
}

#[tokio::test]
async fn a_request_that_is_not_taken_hides_the_last_outcome() {
    let mut node = FakeNode::new(&[]);
    node.annotate(PROGRESS, Some(r#"{"phase": "upgraded", "message": ""}"#));
    node.annotate(REQUEST, Some("1.34"));
    assert_eq!(row(node).await["rollout"]["phase"], "pending");
}

#[tokio::test]
async fn a_silent_node_is_unknown_with_the_time_last_seen() {
    let healthy = || changed(FakeNode::new(&[]), |node| node.lease = Some(LATER));
    let an_hour_ago = "2027-01-01T11:00:00Z";
    let stopped = "2027-01-01T12:01:00Z";
    let no_heartbeat =
        |node: &mut FakeNode| node.condition(CONDITION)["lastHeartbeatTime"] = an_hour_ago.into();
    for (node, last_seen) in [
        (changed(healthy(), FakeNode::go_offline), "2027-01-01T12:04:00Z"),
        (changed(FakeNode::of_release_0_1(&[]), FakeNode::go_offline), NOON),
        (changed(healthy(), no_heartbeat), an_hour_ago),
        (reporting(json!({"stopped": stopped})), stopped),
    ] {
        let row = row(node).await;
        let seen = json!([row["status"], row["healthy"], row["last_seen"]]);
        assert_eq!(seen, json!(["Unknown", false, last_seen]));
        assert!(row["problem"].as_str().unwrap().contains(last_seen));
    }
    assert_eq!(row(healthy()).await["healthy"], true);
    assert_eq!(row(reporting(json!({"stopped": an_hour_ago}))).await["healthy"], true);
}

#[tokio::test]
async fn only_a_ready_node_whose_condition_is_true_is_healthy() {
    let failing =
        || reporting(json!({"findings": [{"name": "a", "result": "fail", "detail": "short"}]}));
    let with = |node, kind, status: &str| {
        changed(node, |node| {
            node.condition(kind)["status"] = status.into();
            node.condition(kind)["message"] = "long".into();
        })
    };
    for (node, status, problem) in [
        (failing(), "Ready", None),
        (with(failing(), CONDITION, "False"), "Ready", Some("short")),
        (with(FakeNode::new(&[]), CONDITION, "Unknown"), "Ready", Some("long")),
        (
            with(FakeNode::new(&[]), "Ready", "False"),
            "NotReady",
            Some("the Node is not Ready: long"),
        ),
    ] {
        let row = row(node).await;
        let seen = json!([row["status"], row["healthy"], row["problem"]]);
        assert_eq!(seen, json!([status, problem.is_none(), problem]));
    }
}

#[tokio::test]
async fn release_0_1_shows_what_it_can() {
    let mut node = FakeNode::of_release_0_1(&[]);
    node.condition(CONDITION)["status"] = "False".into();
    node.condition(CONDITION)["message"] = "no hub".into();
    let row =
        json!(nodes::describe(&FakeCluster::of([node]).admin(), "n0").await.unwrap().nodes[0]);
    let seen = json!([row["agent"], row["problem"], row["nat"], row["reboot_needed"]]);
    assert_eq!(seen, json!(["0.1", "no hub", null, null]));
    assert_eq!(row["findings"][0]["detail"], "no hub");
}

#[tokio::test]
async fn one_node_is_shown_with_its_findings_and_paths_and_cannot_drive_the_terminal() {
    let evil = "a\u{1b}[2J\nb";
    let mut node = reporting(json!({
        "findings": [{"name": evil, "result": "fail", "detail": evil, "fix": evil}],
        "overlay": {"nat": evil, "paths": [{"path": evil, "relayProtocol": evil, "reason": evil, "peers": ["n1", evil]}]},
    }));
    node.condition(CONDITION)["status"] = "False".into();
    node.set_state(json!({"rebootNeeded": [evil]}));
    node.annotate(HOSTNAME, Some(evil));
    node.annotate(PROGRESS, Some(&json!({"phase": evil, "message": evil}).to_string()));
    let admin = FakeCluster::of([node, FakeNode::new(&[])]).admin();

    let row = json!(nodes::describe(&admin, "HOST-N0").await.unwrap().nodes[0]);
    let tame = "a[2J b";
    let peer = json!({"name": "n1", "hostname": "host-n1", "path": tame, "relay_protocol": tame, "reason": tame});
    assert_eq!(row["peers"][0], peer);
    assert_eq!(row["findings"][0]["fix"], tame);
    assert!(!row.to_string().contains('\\'), "{row}");
    assert!(nodes::describe(&admin, "typo").await.is_err());
}

#[tokio::test]
async fn a_large_fleet_takes_a_few_calls_and_needs_only_the_right_to_list_nodes() {
    let cluster = FakeCluster::of((0..1200).map(|_| FakeNode::new(&[])));
    cluster.with("n7", |node| node.object = json!({"metadata": {}}));
    assert_eq!(nodes::list(&cluster.admin(), "").await.unwrap().nodes.len(), 1199);
    assert_eq!(cluster.state().calls, 6);

    cluster.state().only_nodes = true;
    let list = nodes::list(&cluster.admin(), "").await.unwrap();
    assert!(list.nodes.iter().all(|node| node.healthy && node.last_seen.is_some()));
}
