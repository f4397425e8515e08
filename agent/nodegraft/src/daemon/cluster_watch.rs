//! Watches the Node and the API server's addresses, and asks for a reconcile when they change.

use std::time::Duration;

use cluster::Node;
use engine::discover::api_route;
use engine::state::{NodeSnapshot, RemovedBy, StateDir};
use model::health::RETIRED;
use model::rollout::{PROGRESS, REQUEST};
use model::{ErrorKind, Problem};
use tokio::time::sleep;

use super::backoff::{Delays, MAX_DELAY};
use super::shared::Shared;

/// The cluster's details are read anew for each connection, since a reconcile may have changed them.
pub async fn follow_node(shared: &Shared) {
    let mut delays = Delays::default();
    loop {
        let on_event = |node: Option<&Node>| {
            delays.reset();
            record(shared, Ok(node.cloned()));
            false
        };
        if let Err(problem) = async { StateDir::system().client()?.follow(on_event).await }.await {
            record(shared, Err(problem));
        }
        sleep(delays.longer()).await;
    }
}

/// kubelet is cut off from the moment that a tunnelled endpoint moves, so its name is watched.
pub async fn follow_endpoint(shared: &Shared) {
    let mut last = None;
    loop {
        let connection = StateDir::system().connection();
        let Some(connection) = connection.filter(|connection| !connection.tunnelled.is_empty())
        else {
            sleep(MAX_DELAY).await;
            continue;
        };
        let found = api_route::addresses(&connection).await.ok();
        if found.as_ref().is_some_and(|found| found != connection.resolved()) && found != last {
            shared.request_reconcile();
        }
        last = found;
        sleep(Duration::from_secs(5)).await;
    }
}

fn record(shared: &Shared, snapshot: NodeSnapshot) {
    let state = StateDir::system();
    if matches!(&snapshot, Ok(Some(node)) if node.annotations.contains_key(RETIRED))
        && let Err(problem) = state.retire(RemovedBy::Cluster)
    {
        tracing::warn!("{}", problem.one_line());
    }
    if let Err(problem) = state.record_seen_taints(&snapshot) {
        tracing::warn!("{}", problem.one_line());
    }
    let before = shared.node.send_replace(Some(snapshot.clone()));
    if before.is_none_or(|before| calls_for_reconcile(&before, &snapshot)) {
        shared.request_reconcile();
    }
}

fn calls_for_reconcile(before: &NodeSnapshot, after: &NodeSnapshot) -> bool {
    let is_untrusted = |problem: &Problem| problem.kind == ErrorKind::UntrustedCertificate;
    let reason =
        |node: &Node| node.condition.as_ref().map(|(condition, _)| condition.reason.clone());
    match (before, after) {
        (Ok(Some(before)), Ok(Some(after))) => {
            let annotation_differs =
                |key: &str| before.annotations.get(key) != after.annotations.get(key);
            before.labels != after.labels
                || before.taints != after.taints
                || before.cordoned != after.cordoned
                || before.readiness != after.readiness
                || reason(before) != reason(after)
                || annotation_differs(REQUEST)
                || annotation_differs(PROGRESS)
                || annotation_differs(RETIRED)
        }
        (Ok(None), Ok(None)) => false,
        (Err(before), Err(after)) => is_untrusted(before) != is_untrusted(after),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use cluster::Readiness;

    use super::*;

    fn node() -> Node {
        Node {
            name: "node".into(),
            provider_id: String::new(),
            cordoned: false,
            address: None,
            annotations: Default::default(),
            condition: None,
            labels: Default::default(),
            taints: Vec::new(),
            readiness: Readiness::Ready,
            reporting: true,
            status_time: None,
            info: Default::default(),
            capacity: Default::default(),
            allocatable: Default::default(),
        }
    }

    #[test]
    fn a_cordon_or_readiness_calls_for_a_reconcile_and_a_heartbeat_does_not() {
        let wakes = |after| calls_for_reconcile(&Ok(Some(node())), &Ok(Some(after)));
        assert!(wakes(Node { cordoned: true, ..node() }));
        assert!(wakes(Node { readiness: Readiness::LacksNetwork, ..node() }));
        assert!(!wakes(Node { status_time: Some(jiff::Timestamp::UNIX_EPOCH), ..node() }));
    }
}
