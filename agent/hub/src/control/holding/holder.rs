//! Follows the Nodes and, while one has autonomy, the Pods, and makes the calls.
//!
//! It takes no event while a call is under way. So the event of any change that a call has missed
//! is still to come, and a patch that loses a race needs no second try.

use std::collections::BTreeMap;
use std::time::Duration;

use cluster::api_error::status_code;
use cluster::failure_log::FailureLog;
use cluster::holding::{self, ApiPod, HELD, MANAGER, Pod};
use cluster::overlay_peers::{PeerSpec, Records, explain};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use model::{Problem, Result};
use netpol::Name;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::access::{self, Access};
use super::nodes::{self, Nodes};
use super::pods::{Action, Pods};
use super::sites::Sites;
use crate::backoff::WatchBackoff;
use crate::control::{PeerCache, rbac};

/// Gathers the events of one moment.
const SOON: Duration = Duration::from_millis(50);
const INTERVAL: Duration = Duration::from_secs(1);
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const ACCESS_INTERVAL: Duration = Duration::from_secs(15);
/// Also while no node has autonomy, the hub must not keep a right that no policy narrows.
const IDLE_ACCESS_INTERVAL: Duration = Duration::from_secs(60);
const PASS_TIMEOUT: Duration = Duration::from_secs(30);
/// How many calls of one kind a pass makes.
const BATCH: usize = 16;

type PodEvents = BoxStream<'static, watcher::Result<Event<ApiPod>>>;

pub async fn run(records: &Records, peers: &PeerCache) {
    // The same rule lets it watch them.
    while !rbac::may_delete_nodes(&records.client).await {
        sleep(ACCESS_INTERVAL).await;
    }
    let node_events = watcher::watcher(nodes::api(&records.client), watcher::Config::default());
    let mut node_events = node_events.backoff(WatchBackoff::default()).boxed();
    let mut holder = Holder::new(records, peers);
    let mut failures = FailureLog::default();
    let mut node_failures = FailureLog::default();
    let mut pod_failures = FailureLog::default();
    let mut next_pass = Instant::now();
    loop {
        tokio::select! {
            biased;
            () = sleep_until(next_pass) => {
                let outcome = timeout(PASS_TIMEOUT, holder.pass()).await;
                let outcome = outcome.unwrap_or_else(|_| Err(no_answer()));
                next_pass = Instant::now() + if outcome == Ok(true) { SOON } else { INTERVAL };
                if outcome != Ok(false) {
                    failures.report(outcome.map(drop).map_err(|it| it.during("cannot hold pods")));
                }
            }
            Some(event) = node_events.next() => {
                let event = logged(&mut node_failures, "Nodes", event);
                if let Some(name) = event.and_then(|event| holder.nodes.apply(event)) {
                    holder.list_pods_of(name);
                }
            }
            Some(event) = next_of(&mut holder.pod_events) => {
                if let Some(event) = logged(&mut pod_failures, "Pods", event) {
                    holder.on_pod(event);
                }
                if !holder.pods.is_empty() {
                    next_pass = next_pass.min(Instant::now() + SOON);
                }
            }
        }
        // A page of a list arrives at once, and the hub has packets to relay meanwhile.
        tokio::task::coop::consume_budget().await;
    }
}

async fn next_of(events: &mut Option<PodEvents>) -> Option<watcher::Result<Event<ApiPod>>> {
    events.as_mut()?.next().await
}

/// After an error, a watch tries again by itself.
fn logged<T>(
    log: &mut FailureLog,
    kind: &str,
    event: watcher::Result<Event<T>>,
) -> Option<Event<T>> {
    match &event {
        // It precedes each attempt.
        Ok(Event::Init) => {}
        Ok(_) => log.report(Ok(())),
        Err(error) => log.report_first(Err(Problem::new(
            format!("cannot watch {kind} to hold pods"),
            error.to_string(),
            "Run `nodegraft hub check`.",
        ))),
    }
    event.ok()
}

fn no_answer() -> Problem {
    let cause = format!("it took more than {} s", PASS_TIMEOUT.as_secs());
    Problem::new("the API server does not answer", cause, "Check the link to it.")
}

struct Holder<'a> {
    records: &'a Records,
    peers: &'a PeerCache,
    nodes: Nodes,
    pods: Pods,
    /// `None` while no Node has autonomy.
    pod_events: Option<PodEvents>,
    /// The Nodes whose pods are to be listed, and from when.
    to_list: BTreeMap<String, Instant>,
    /// Pods that were held before this hub could watch them have been looked for.
    has_swept: bool,
    /// As it was last seen, and when.
    access: Option<(Access, Instant)>,
    next_survey: Instant,
}

impl<'a> Holder<'a> {
    fn new(records: &'a Records, peers: &'a PeerCache) -> Self {
        Self {
            records,
            peers,
            nodes: Nodes::default(),
            pods: Pods::default(),
            pod_events: None,
            to_list: BTreeMap::new(),
            has_swept: false,
            access: None,
            next_survey: Instant::now(),
        }
    }

    fn on_pod(&mut self, event: Event<ApiPod>) {
        match event {
            Event::Init => self.pods.forget_all(),
            Event::InitApply(pod) | Event::Apply(pod) => self.pods.observe(pod, &self.nodes),
            Event::Delete(pod) => self.pods.forget(&Name::of(&pod.metadata)),
            Event::InitDone => {}
        }
    }

    /// After a moment, so that a node cannot keep the hub listing by changing its annotation.
    fn list_pods_of(&mut self, node: String) {
        self.to_list.entry(node).or_insert_with(|| Instant::now() + INTERVAL);
    }

    /// Says whether it has written to a pod.
    async fn pass(&mut self) -> Result<bool> {
        if !self.nodes.has_listed {
            return Ok(false);
        }
        let has_autonomy = self.nodes.with_autonomy().next().is_some();
        let may_act = self.may_act(has_autonomy).await?;
        if !may_act {
            self.pod_events = None;
            self.pods = Pods::default();
            self.to_list.clear();
            self.has_swept = false;
        } else {
            self.follow_pods(has_autonomy).await?;
        }
        let surveyed = self.survey(may_act).await;
        let listed = self.list_pods().await;
        let has_acted = self.act().await?;
        surveyed.and(listed).map(|()| has_acted)
    }

    async fn may_act(&mut self, has_autonomy: bool) -> Result<bool> {
        let is_due = self.access.as_ref().is_none_or(|(access, at)| {
            let is_idle = !has_autonomy && *access == Access::Withheld;
            at.elapsed() >= if is_idle { IDLE_ACCESS_INTERVAL } else { ACCESS_INTERVAL }
        });
        if is_due {
            let now = access::access(&self.records.client).await?;
            let before = self.access.replace((now.clone(), Instant::now()));
            // The first time, the manifest may be half applied.
            if let (Access::Unguarded(problem), Some((Access::Unguarded(_), _))) = (now, before) {
                access::give_up(&self.records.client).await?;
                tracing::warn!("{}", problem.during("no pods are held any more").one_line());
            }
        }
        Ok(matches!(self.access, Some((Access::Guarded, _))))
    }

    async fn follow_pods(&mut self, has_autonomy: bool) -> Result<()> {
        if !has_autonomy {
            self.pod_events = None;
            if !self.has_swept {
                self.list(&ListParams::default().labels(HELD)).await?;
                self.has_swept = true;
            }
        } else if self.pod_events.is_none() {
            let pods = holding::pods(&self.records.client);
            let events = watcher::watcher(pods, watcher::Config::default());
            self.pod_events = Some(events.backoff(WatchBackoff::default()).boxed());
            self.to_list.clear();
            self.has_swept = false;
        }
        Ok(())
    }

    async fn list(&mut self, which: &ListParams) -> Result<()> {
        for pod in holding::pods(&self.records.client).list(which).await.map_err(explain)? {
            self.pods.observe(pod, &self.nodes);
        }
        Ok(())
    }

    async fn list_pods(&mut self) -> Result<()> {
        let due = self.to_list.iter().filter(|(_, at)| **at <= Instant::now());
        for node in Vec::from_iter(due.map(|(node, _)| node.clone()).take(BATCH)) {
            self.list(&holding::on_node(&node)).await?;
            self.to_list.remove(&node);
        }
        Ok(())
    }

    /// Learns the neighbours of the nodes that are there, and asks after those that are not.
    async fn survey(&mut self, may_evict: bool) -> Result<()> {
        let is_due = self.next_survey <= Instant::now();
        if !is_due && self.pods.silences.is_empty() {
            return Ok(());
        }
        let mut sites = Sites::new(&self.nodes, self.peers);
        let earlier = std::mem::take(&mut self.pods.silences);
        let mut learnt = Vec::new();
        for (name, node) in self.nodes.with_autonomy() {
            if self.peers.is_connected(name) {
                if is_due && let Some(neighbours) = sites.learn_neighbours(name, node) {
                    learnt.push((name, neighbours));
                }
            } else if may_evict && node.unreachable_since.is_some() {
                let was_silent = earlier.contains_key(name);
                let is_emptied =
                    was_silent && !self.to_list.contains_key(name) && !self.pods.has_any_on(name);
                let silence =
                    if is_emptied { None } else { sites.silence_of(name, node, Timestamp::now()) };
                if silence.is_some() && !was_silent {
                    self.to_list.insert(name.clone(), Instant::now());
                }
                if silence.is_some() || was_silent {
                    self.pods.silences.insert(name.clone(), silence.unwrap_or_default());
                }
            }
        }
        if is_due {
            self.next_survey = Instant::now() + SURVEY_INTERVAL;
            sites.ask();
        }
        for (name, neighbours) in learnt.into_iter().take(BATCH) {
            let with_them = |peer| PeerSpec { neighbours: neighbours.clone(), ..peer };
            self.records.update(name, with_them).await?;
        }
        Ok(())
    }

    async fn act(&mut self) -> Result<bool> {
        let due = self.pods.due(&self.nodes, BATCH);
        let client = &self.records.client;
        let calls = due.iter().map(|(name, pod, action)| carry_out(client, name, pod, action));
        let mut outcome = Ok(!due.is_empty());
        for (result, (name, pod, _)) in join_all(calls).await.into_iter().zip(&due) {
            match result {
                Err(error) if !matches!(status_code(&error), Some(404 | 409)) => {
                    self.pods.postpone(name);
                    outcome = Err(explain(error));
                }
                result => {
                    self.pods.forget(name);
                    if result.is_err() && self.pod_events.is_none() {
                        self.list_pods_of(pod.node.clone());
                    }
                }
            }
        }
        outcome
    }
}

async fn carry_out(
    client: &kube::Client,
    name: &Name,
    pod: &Pod,
    action: &Action,
) -> kube::Result<()> {
    let pods = Api::<core::Pod>::namespaced(client.clone(), name.namespace());
    match action {
        Action::Patch(terms) => {
            let params = PatchParams { field_manager: Some(MANAGER.into()), ..Default::default() };
            pods.patch_metadata(name.name(), &params, &Patch::Merge(pod.patch(terms))).await?;
        }
        Action::Evict { cause } => {
            let same_pod = Preconditions { uid: pod.uid.clone(), resource_version: None };
            pods.delete(name.name(), &DeleteParams::default().preconditions(same_pod)).await?;
            tracing::warn!("evicted {name} from {}, since {cause}", pod.node);
        }
    }
    Ok(())
}
