mod api_server;
mod machine;
mod replica;
mod store;
mod vpc;

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use model::config::HubConfig;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

pub use self::api_server::{FIRST_MANIFEST, FakeApi, Link};
pub use self::machine::{Connection, Enrolled, Machine, RawStream, answer_to, enrol_at_once};
pub use self::replica::Replica;
pub use self::store::{CLAIMS, CONFIG_MAPS, CSRS, LEASES, NODES, PEERS, POOLS, SECRETS};
pub use self::vpc::{FakeVpc, route};

pub fn simulate(test: impl Future<Output = ()>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let limited = async { timeout(Duration::from_secs(7200), test).await.expect("the test hangs") };
    tokio::task::LocalSet::new().block_on(&runtime.unwrap(), limited);
}

/// Lets this much paused time go by.
pub async fn advance(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// Says how long it took.
pub async fn eventually(what: &str, mut is_true: impl FnMut() -> bool) -> Duration {
    let began = Instant::now();
    while !is_true() {
        assert!(began.elapsed() < Duration::from_secs(120), "waited in vain for {what}");
        sleep(Duration::from_millis(50)).await;
    }
    began.elapsed()
}

/// As the API server writes a time.
pub fn minutes_ago(minutes: i64) -> Value {
    json!(format!("{:.0}", Timestamp::now() - SignedDuration::from_mins(minutes)))
}

pub fn config_with(spec: Value) -> HubConfig {
    let document =
        json!({"apiVersion": "nodegraft.io/v1alpha1", "kind": "HubConfig", "spec": spec});
    model::config::read_hub(document.to_string().as_bytes()).unwrap()
}

pub fn config_of(nodes: &str, pods: &str) -> HubConfig {
    config_with(json!({"subnets": [{"cidr": nodes, "use": "node"}, {"cidr": pods, "use": "pod"}]}))
}

pub fn config() -> HubConfig {
    config_of("10.127.0.0/24", "10.160.0.0/16")
}

/// A cluster with one running hub.
pub async fn overlay() -> (FakeApi, Replica) {
    let api = FakeApi::new();
    let hub = Replica::start(&api, "hub.a", &config()).await;
    (api, hub)
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{:?} lacks {part:?}", text.as_ref());
}

/// Restores a snapshot from so many writes ago that the versions stay behind those which each watch
/// has seen. It returns once the hubs have put their records back.
pub async fn roll_etcd_back(api: &FakeApi) {
    advance(10).await;
    let snapshot = api.snapshot_etcd();
    for number in 0..500 {
        api.register_node(&format!("lost-{number}"));
    }
    let metadata = json!({"namespace": "lost", "name": "lost"});
    api.create("services", json!({"metadata": metadata, "spec": {}}));
    api.create("networkpolicies", json!({"metadata": metadata, "spec": {}}));
    Machine::new("late").enrol(api).await;
    advance(10).await;
    api.restore_etcd(snapshot);
    eventually("the lost record", || api.peers().contains_key("late")).await;
    advance(10).await;
}
