//! `upgrade --selector` against a fake API server, whose nodes answer as their daemons would.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::admin::Admin;
use cluster::machine_info::HOSTNAME;
use kube::client::Body;
use model::drain::Deletions;
use model::health::CONDITION;
use model::rollout::{Action, PROGRESS, REQUEST, RolloutPhase, RolloutProgress, RolloutRequest};
use nodegraft_fleet::rollout::{self, RolloutOptions, Selection, UpgradeReport};
use serde_json::{Value, json};
use tokio::time::Instant;

const UPGRADE_TAKES: Duration = Duration::from_secs(60);
const RACK: Selection = Selection::Labels("rack=a");

struct FakeNode {
    /// The annotation that its daemon ends with. Without one, the daemon is not running.
    answer: Option<String>,
    annotations: BTreeMap<String, String>,
    asked_at: Option<Instant>,
}

impl FakeNode {
    fn poll(&mut self, name: &str) -> Value {
        if let Some(answer) = &self.answer
            && self.asked_at.is_some_and(|asked| asked.elapsed() >= UPGRADE_TAKES)
            && self.annotations.remove(REQUEST).is_some()
        {
            self.annotations.insert(PROGRESS.into(), answer.clone());
        }
        let conditions = [CONDITION, "Ready"].map(|kind| json!({"type": kind, "status": "True"}));
        json!({
            "metadata": {
                "name": name,
                "labels": {HOSTNAME: format!("host-{name}")},
                "annotations": self.annotations,
            },
            "status": {"conditions": conditions},
        })
    }

    fn patch(&mut self, patch: &Value) {
        for (key, value) in patch["metadata"]["annotations"].as_object().unwrap() {
            match value.as_str() {
                Some(value) => self.annotations.insert(key.clone(), value.into()),
                None => self.annotations.remove(key),
            };
        }
        if self.annotations.contains_key(REQUEST) {
            self.asked_at.get_or_insert_with(Instant::now);
        }
    }
}

#[derive(Clone)]
struct FakeCluster(Arc<Mutex<BTreeMap<String, FakeNode>>>);

impl FakeCluster {
    /// The nodes are named `n0`, `n1` and so on.
    fn answering(answers: &[Option<String>]) -> Self {
        let nodes = answers.iter().cloned().enumerate().map(|(index, answer)| {
            (format!("n{index}"), FakeNode { answer, annotations: BTreeMap::new(), asked_at: None })
        });
        Self(Arc::new(Mutex::new(nodes.collect())))
    }

    async fn serve(self, request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await.unwrap();
        let mut nodes = self.0.lock().unwrap();
        let reply = match head.uri.path().strip_prefix("/api/v1/nodes/") {
            None => {
                let items = Vec::from_iter(nodes.iter_mut().map(|(name, node)| node.poll(name)));
                json!({"metadata": {}, "items": items})
            }
            Some(name) => {
                let node = nodes.get_mut(name).unwrap();
                if head.method == http::Method::PATCH {
                    node.patch(&serde_json::from_slice(&body).unwrap());
                }
                node.poll(name)
            }
        };
        Ok(http::Response::new(reply.to_string().into_bytes().into()))
    }

    async fn roll_out(&self, max_unavailable: usize, dry_run: bool) -> UpgradeReport {
        self.try_to_roll_out(RACK, max_unavailable, dry_run).await.unwrap()
    }

    async fn try_to_roll_out(
        &self,
        selection: Selection<'_>,
        max_unavailable: usize,
        dry_run: bool,
    ) -> model::Result<UpgradeReport> {
        let cluster = self.clone();
        let service = tower::service_fn(move |request| cluster.clone().serve(request));
        let options = RolloutOptions {
            selection,
            request: RolloutRequest {
                id: None,
                action: Action::Upgrade("1.34".parse().unwrap()),
                expires: None,
                timeout: Duration::from_secs(1200),
                may_delete: Deletions::default(),
                dry_run,
            },
            max_unavailable: max_unavailable.try_into().unwrap(),
            ready_timeout: Duration::from_secs(180),
        };
        rollout::run(&Admin::new(kube::Client::new(service, "default")), &options).await
    }

    /// For each node, in which minute it was asked.
    fn asked(&self, began: Instant) -> Vec<Option<u64>> {
        let nodes = self.0.lock().unwrap();
        nodes.values().map(|node| Some((node.asked_at? - began).as_secs() / 60)).collect()
    }

    fn has_annotation(&self, key: &str) -> bool {
        self.0.lock().unwrap().values().any(|node| node.annotations.contains_key(key))
    }
}

fn ends(phase: RolloutPhase) -> Option<String> {
    Some(RolloutProgress { id: None, phase, message: "why\u{1b}[2J".into() }.annotation())
}

fn results(report: &UpgradeReport) -> Vec<String> {
    let nodes = json!(report.nodes);
    nodes.as_array().unwrap().iter().map(|node| node["result"].as_str().unwrap().into()).collect()
}

#[tokio::test(start_paused = true)]
async fn no_more_nodes_than_allowed_upgrade_at_once() {
    let began = Instant::now();
    let cluster = FakeCluster::answering(&vec![ends(RolloutPhase::Upgraded); 5]);
    let report = cluster.roll_out(2, false).await;
    assert_eq!(results(&report), ["upgraded"; 5]);
    assert_eq!(cluster.asked(began), [0, 0, 1, 1, 2].map(Some));
    assert_eq!(report.verdict(false), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn no_node_is_asked_after_a_failure() {
    let began = Instant::now();
    let cluster = FakeCluster::answering(
        &[RolloutPhase::Upgraded, RolloutPhase::Failed, RolloutPhase::Upgraded].map(ends),
    );
    let report = cluster.roll_out(1, false).await;
    assert_eq!(results(&report), ["upgraded", "failed", "skipped"]);
    assert_eq!(cluster.asked(began), [Some(0), Some(1), None]);
    let problem = report.verdict(false).unwrap_err();
    assert_eq!(problem.what, "the upgrade has stopped at the node n1");
    assert_eq!(problem.cause, "why[2J");
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_asks_every_node_and_leaves_no_annotation() {
    let cluster = FakeCluster::answering(&[RolloutPhase::Failed, RolloutPhase::Planned].map(ends));
    assert_eq!(results(&cluster.roll_out(1, true).await), ["failed", "planned"]);
    assert!(!cluster.has_annotation(REQUEST) && !cluster.has_annotation(PROGRESS));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_no_daemon_takes_is_withdrawn() {
    let cluster = FakeCluster::answering(&[None]);
    let report = cluster.roll_out(1, false).await;
    assert_eq!(results(&report), ["failed"]);
    assert!(report.nodes[0].message.contains("now withdrawn"), "{}", report.nodes[0].message);
    assert!(!cluster.has_annotation(REQUEST));
}

#[tokio::test(start_paused = true)]
async fn a_selector_that_matches_nothing_is_an_error() {
    let refusal = FakeCluster::answering(&[]).try_to_roll_out(RACK, 1, false).await.err().unwrap();
    assert!(refusal.one_line().contains("rack=a"), "{refusal}");
}

#[tokio::test(start_paused = true)]
async fn named_nodes_are_each_asked_once_and_none_is_if_a_name_is_unknown() {
    let cluster = FakeCluster::answering(&vec![ends(RolloutPhase::Upgraded); 3]);
    let began = Instant::now();
    let names = ["n0", "HOST-N2", "n2", "typo"].map(String::from);

    let refused = cluster.try_to_roll_out(Selection::Names(&names), 1, false).await;
    assert_eq!(refused.err().unwrap().what, "cannot upgrade the node \"typo\"");
    assert_eq!(cluster.asked(began), [None; 3]);

    let report = cluster.try_to_roll_out(Selection::Names(&names[..3]), 1, false).await.unwrap();
    assert_eq!(report.nodes.len(), 2);
    assert_eq!(cluster.asked(began), [Some(0), None, Some(1)]);
}
