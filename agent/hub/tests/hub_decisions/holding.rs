//! Holding the pods of a site that is cut off, and evicting those of a dead machine.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::rc::Rc;

use cluster::holding::{HELD, NOT_READY, UNREACHABLE};
use cluster::manifest;
use mesh::frame::{Message, Sighting};
use model::autonomy::HOLD_PODS_FOR;
use model::config::ZONE;
use model::health::Verdict;
use nodegraft_hub::check::pod_holding;
use serde_json::{Value, json};
use tokio::task::{JoinHandle, spawn_local};

use crate::support::*;

const PODS: &str = "pods";
const POLICIES: &str = "validatingadmissionpolicies";
const ROLE_BINDINGS: &str = "clusterrolebindings";
const DAY: i64 = 86_400;
const USUAL: [Option<i64>; 2] = [Some(300); 2];

fn grant(api: &FakeApi) {
    api.apply_manifest(&format!("{}---\n{}", manifest::HUB, manifest::HOLD_PODS));
    for name in ["nodegraft-hold-pods", "nodegraft-hold-pods-nodes"] {
        api.create(POLICIES, json!({"metadata": {"name": name}}));
        let binding = json!({"metadata": {"name": name}, "spec": {"validationActions": ["Deny"]}});
        api.create("validatingadmissionpolicybindings", binding);
    }
    api.create(ROLE_BINDINGS, json!({"metadata": {"name": "nodegraft-hold-pods"}}));
}

async fn granted() -> (FakeApi, Replica) {
    let api = FakeApi::new();
    grant(&api);
    let hub = Replica::start(&api, "hub.a", &config()).await;
    (api, hub)
}

fn ready(status: &str, minutes: i64) -> Value {
    let since = minutes_ago(minutes);
    json!({"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": since}]})
}

fn register(api: &FakeApi, name: &str, hold: Option<&str>) {
    let metadata = json!({"name": name, "labels": {ZONE: "shop"}});
    api.create(NODES, json!({"metadata": metadata, "spec": {}, "status": ready("True", 600)}));
    ask_for(api, name, hold);
}

fn ask_for(api: &FakeApi, node: &str, hold: Option<&str>) {
    api.patch(NODES, node, json!({"metadata": {"annotations": {HOLD_PODS_FOR: hold}}}));
}

fn taint(api: &FakeApi, node: &str, minutes: i64) {
    let taint =
        json!({"key": UNREACHABLE, "effect": "NoExecute", "timeAdded": minutes_ago(minutes)});
    api.patch(
        NODES,
        node,
        json!({"spec": {"taints": [taint]}, "status": ready("Unknown", minutes)}),
    );
}

fn tolerations(seconds: [Option<i64>; 2]) -> Value {
    let one = |(key, seconds)| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    [NOT_READY, UNREACHABLE].into_iter().zip(seconds).map(one).collect()
}

/// Its author has written its tolerations.
fn pod(name: &str, node: &str, tolerations: Value) -> Value {
    let author = json!({"manager": "kubectl", "fieldsV1": {"f:spec": {"f:tolerations": {}}}});
    let metadata = json!({
        "name": name,
        "namespace": "default",
        "creationTimestamp": minutes_ago(600),
        "managedFields": [author],
    });
    json!({"metadata": metadata, "spec": {"nodeName": node, "tolerations": tolerations}})
}

fn run(api: &FakeApi, name: &str, node: &str, seconds: [Option<i64>; 2]) {
    api.create(PODS, pod(name, node, tolerations(seconds)));
}

fn seconds_in(pod: &Value) -> [Option<i64>; 2] {
    [0, 1].map(|at| pod["spec"]["tolerations"][at]["tolerationSeconds"].as_i64())
}

fn seconds(api: &FakeApi, pod: &str) -> [Option<i64>; 2] {
    seconds_in(&api.get(PODS, pod).unwrap())
}

async fn until_seconds(api: &FakeApi, pod: &str, wanted: i64) -> std::time::Duration {
    eventually("the tolerations", || seconds(api, pod) == [Some(wanted); 2]).await
}

fn is_labelled(api: &FakeApi, pod: &str) -> bool {
    api.get(PODS, pod).unwrap()["metadata"]["labels"][HELD].is_string()
}

#[test]
fn a_pod_is_held_as_soon_as_it_is_bound_and_only_on_a_node_that_asks() {
    simulate(async {
        let (api, _hub) = granted().await;
        register(&api, "till", Some("86400"));
        register(&api, "cloud", None);
        run(&api, "web", "", USUAL);
        run(&api, "other", "cloud", USUAL);
        advance(5).await;
        assert_eq!(seconds(&api, "web"), USUAL);
        api.patch(PODS, "web", json!({"spec": {"nodeName": "till"}}));
        assert!(until_seconds(&api, "web", DAY).await.as_millis() <= 200);
        advance(60).await;
        assert_eq!(api.history_of(PODS, "other").len(), 1);
    });
}

#[test]
fn the_hold_follows_the_annotation_within_its_bound_and_leaves_no_trace() {
    simulate(async {
        let (api, _hub) = granted().await;
        register(&api, "till", None);
        run(&api, "web", "till", [Some(300), Some(900)]);
        let year = 365 * DAY;
        for (hold, wanted) in [
            (Some("86400"), [DAY, DAY]),
            (Some("600"), [600, 900]),
            (Some("60"), [300, 900]),
            (Some("18446744073709551615"), [year, year]),
            (Some("-1"), [300, 900]),
            (Some("86400"), [DAY, DAY]),
            (None, [300, 900]),
        ] {
            ask_for(&api, "till", hold);
            advance(20).await;
            assert_eq!(seconds(&api, "web"), wanted.map(Some), "{hold:?}");
            assert_eq!(is_labelled(&api, "web"), wanted[0] != 300, "{hold:?}");
        }
    });
}

#[test]
fn an_authors_choice_is_kept_and_a_clusters_shorter_default_is_none() {
    simulate(async {
        let (api, _hub) = granted().await;
        register(&api, "till", Some("86400"));
        run(&api, "endless", "till", [None, None]);
        run(&api, "longer", "till", [Some(2 * DAY); 2]);
        run(&api, "hasty", "till", [Some(300), Some(30)]);
        let any_taint =
            json!([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 400}]);
        api.create(PODS, pod("any-taint", "till", any_taint));
        let mut defaulted = pod("defaulted", "till", tolerations([Some(30); 2]));
        defaulted["metadata"]["managedFields"][0]["fieldsV1"] = json!({"f:spec": {}});
        api.create(PODS, defaulted);
        run(&api, "half", "till", [Some(300), None]);
        advance(20).await;
        for name in ["endless", "longer", "hasty", "any-taint"] {
            assert_eq!(api.history_of(PODS, name).len(), 1, "{name}");
        }
        assert_eq!(seconds(&api, "defaulted"), [Some(DAY); 2]);
        assert_eq!(seconds(&api, "half"), [Some(DAY), None]);
    });
}

#[test]
fn two_hubs_stop_a_running_timer_once_and_then_leave_the_pod_alone() {
    simulate(async {
        let api = FakeApi::new();
        grant(&api);
        register(&api, "till", Some("86400"));
        taint(&api, "till", 1);
        run(&api, "web", "till", USUAL);
        let _first = Replica::start(&api, "hub.a", &config()).await;
        let _second = Replica::start(&api, "hub.b", &config()).await;
        eventually("the endless toleration", || seconds(&api, "web") == [None; 2]).await;
        assert!(until_seconds(&api, "web", DAY).await.as_secs() >= 4);
        advance(600).await;
        let history = Vec::from_iter(api.history_of(PODS, "web").iter().map(seconds_in));
        assert_eq!(history, [USUAL, [None; 2], [Some(DAY); 2]]);
    });
}

#[test]
fn a_hub_that_was_stopped_gives_back_what_was_switched_off_meanwhile() {
    simulate(async {
        let (api, hub) = granted().await;
        register(&api, "till", Some("86400"));
        run(&api, "web", "till", USUAL);
        until_seconds(&api, "web", DAY).await;
        let stopped = hub.stop().await;
        ask_for(&api, "till", None);
        let _hub = stopped.start(&api).await;
        until_seconds(&api, "web", 300).await;
    });
}

#[test]
fn a_right_with_no_policy_is_given_up_also_while_no_node_has_autonomy() {
    simulate(async {
        let (api, _hub) = overlay().await;
        register(&api, "cloud", None);
        advance(590).await;
        assert_eq!(api.calls_for(POLICIES), 10);
        grant(&api);
        api.delete(POLICIES, "nodegraft-hold-pods");
        advance(90).await;
        assert!(api.list(ROLE_BINDINGS).is_empty());
    });
}

#[test]
fn a_node_that_reports_a_fault_is_not_cut_off_and_loses_its_pods_at_the_usual_time() {
    simulate(async {
        let (api, _hub) = granted().await;
        register(&api, "till", Some("86400"));
        run(&api, "web", "till", USUAL);
        until_seconds(&api, "web", DAY).await;
        let keeps_web = async |status, tainted, changed| {
            let taint =
                json!({"key": NOT_READY, "effect": "NoExecute", "timeAdded": minutes_ago(tainted)});
            let node = json!({"spec": {"taints": [taint]}, "status": ready(status, changed)});
            api.patch(NODES, "till", node);
            advance(10).await;
            api.get(PODS, "web").is_some()
        };
        assert!(keeps_web("Unknown", 60, 60).await);
        assert!(keeps_web("False", 60, 4).await);
        assert!(keeps_web("False", 4, 60).await);
        assert!(!keeps_web("False", 6, 6).await);
    });
}

#[test]
fn the_right_is_used_only_under_its_policies_and_given_up_without_them() {
    simulate(async {
        let (api, hub) = overlay().await;
        let verdict = async || pod_holding(Some(&hub.link.client)).await.result;
        assert_eq!(verdict().await, Verdict::Pass);
        register(&api, "till", Some("86400"));
        run(&api, "web", "till", USUAL);
        advance(30).await;
        assert_eq!((verdict().await, seconds(&api, "web")), (Verdict::Warn, USUAL));
        grant(&api);
        until_seconds(&api, "web", DAY).await;
        assert_eq!(verdict().await, Verdict::Pass);

        api.delete(POLICIES, "nodegraft-hold-pods-nodes");
        assert_eq!(verdict().await, Verdict::Fail);
        eventually("the right to go", || api.list(ROLE_BINDINGS).is_empty()).await;
        run(&api, "later", "till", USUAL);
        advance(10).await;
        assert_eq!(seconds(&api, "later"), USUAL);
    });
}

/// Nodes of one zone that answer the hub's surveys. `a` has the pod `web`.
struct Shop {
    api: FakeApi,
    machines: BTreeMap<&'static str, Machine>,
    online: BTreeMap<&'static str, JoinHandle<()>>,
    /// What one node says of another, where that is not `Lan`.
    says: Rc<RefCell<BTreeMap<(&'static str, Ipv4Addr), Sighting>>>,
}

impl Shop {
    async fn open(api: &FakeApi, hub: &Replica, names: &[&'static str]) -> Self {
        let machines = names.iter().map(|&name| (name, Machine::new(name))).collect();
        let mut shop =
            Self { api: api.clone(), machines, online: BTreeMap::new(), says: Rc::default() };
        for name in names {
            register(api, name, Some("86400"));
            shop.connect(hub, name).await;
        }
        run(api, "web", "a", USUAL);
        advance(30).await;
        shop
    }

    async fn connect(&mut self, hub: &Replica, name: &'static str) {
        let mut connection = self.machines[name].join(&self.api, hub).await;
        let says = self.says.clone();
        let answer = async move {
            while let Ok(messages) = connection.ping().await {
                for message in messages {
                    let Message::Survey { peers } = message else { continue };
                    let look =
                        |peer| (peer, *says.borrow().get(&(name, peer)).unwrap_or(&Sighting::Lan));
                    let peers = peers.into_iter().map(look).collect();
                    connection.send(Message::Sightings { peers }).await;
                }
                advance(1).await;
            }
        };
        self.online.insert(name, spawn_local(answer));
    }

    /// The cluster has not heard from it for so long.
    fn lose(&mut self, name: &str, minutes: i64) {
        self.online[name].abort();
        taint(&self.api, name, minutes);
    }

    fn say(&self, witnesses: &[&'static str], subject: &str, sighting: Sighting) {
        let subject = self.machines[subject].address(&self.api);
        self.says.borrow_mut().extend(witnesses.iter().map(|&it| ((it, subject), sighting)));
    }

    async fn keeps_web(&self) -> bool {
        advance(200).await;
        self.api.get(PODS, "web").is_some()
    }
}

#[test]
fn a_dead_machines_pods_go_at_their_own_time_after_the_taint_even_across_a_restart() {
    simulate(async {
        let (api, hub) = granted().await;
        let mut shop = Shop::open(&api, &hub, &["a", "b", "c"]).await;
        run(&api, "patient", "a", [Some(900); 2]);
        run(&api, "endless", "a", [None; 2]);
        shop.say(&["b", "c"], "a", Sighting::Silent);
        shop.lose("a", 4);
        assert!(shop.keeps_web().await);

        let hub = hub.stop().await.start(&api).await;
        for name in ["b", "c"] {
            shop.online[name].abort();
            shop.connect(&hub, name).await;
        }
        taint(&api, "a", 6);
        assert!(!shop.keeps_web().await);
        assert!(api.get(PODS, "patient").is_some());
        taint(&api, "a", 16);
        advance(10).await;
        assert!(api.get(PODS, "patient").is_none() && api.get(PODS, "endless").is_some());
    });
}

#[test]
fn a_machine_that_is_alone_or_that_any_neighbour_reaches_keeps_its_pods() {
    simulate(async {
        let (api, hub) = granted().await;
        let mut alone = Shop::open(&api, &hub, &["a"]).await;
        alone.lose("a", 60);
        assert!(alone.keeps_web().await);

        let (api, hub) = granted().await;
        let mut shop = Shop::open(&api, &hub, &["a", "b", "c", "d"]).await;
        shop.say(&["b", "c"], "a", Sighting::Silent);
        shop.lose("a", 60);
        assert!(shop.keeps_web().await);
        shop.say(&["d"], "a", Sighting::Silent);
        assert!(!shop.keeps_web().await);
    });
}

#[test]
fn one_witness_is_not_believed_against_a_site_that_is_cut_off() {
    simulate(async {
        let (api, hub) = granted().await;
        let mut shop = Shop::open(&api, &hub, &["a", "b", "c"]).await;
        shop.say(&["c"], "a", Sighting::Silent);
        shop.lose("a", 60);
        shop.lose("b", 60);
        assert!(shop.keeps_web().await);
    });
}

#[test]
fn a_node_that_shares_only_the_zone_is_no_witness_whatever_it_claims() {
    simulate(async {
        let (api, hub) = granted().await;
        let mut shop = Shop::open(&api, &hub, &["a", "far"]).await;
        assert!(api.peers()["a"].neighbours.contains("far"));
        shop.say(&["a"], "far", Sighting::Elsewhere);
        advance(700).await;
        assert!(api.peers()["a"].neighbours.is_empty());
        assert!(api.peers()["far"].neighbours.contains("a"));
        shop.say(&["far"], "a", Sighting::Silent);
        shop.lose("a", 60);
        assert!(shop.keeps_web().await);
    });
}

#[test]
fn a_site_that_comes_back_node_by_node_has_a_quarter_of_an_hour() {
    simulate(async {
        let (api, hub) = granted().await;
        let mut shop = Shop::open(&api, &hub, &["a", "b"]).await;
        shop.say(&["b"], "a", Sighting::Silent);
        shop.lose("a", 60);
        shop.lose("b", 60);
        assert!(shop.keeps_web().await);
        shop.connect(&hub, "b").await;
        api.patch(NODES, "b", json!({"spec": {"taints": null}, "status": ready("True", 14)}));
        assert!(shop.keeps_web().await);
        api.patch(NODES, "b", json!({"status": ready("True", 16)}));
        assert!(!shop.keeps_web().await);
    });
}
