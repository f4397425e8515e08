//! An API server whose nodes answer as their daemons would, by tokio's clock.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};

use cluster::admin::Admin;
use cluster::machine_info::HOSTNAME;
use kube::client::Body;
use model::Digest;
use model::group::NODE_STATE;
use model::health::CONDITION;
use model::rollout::{PROGRESS, REQUEST, Request, RolloutPhase, RolloutProgress};
use serde_json::{Value, json};
use tokio::time::Instant;

pub const NOON: &str = "2027-01-01T12:00:00Z";

pub struct FakeNode {
    pub object: Value,
    /// Each phase of a request, with the second in which it begins. Empty if the daemon takes none.
    pub script: Vec<(u64, RolloutPhase)>,
    pub pods: Vec<Value>,
    pub lease: Option<&'static str>,
    /// Each request that it has got, and when.
    pub requests: Vec<(String, Instant)>,
    is_at_work: bool,
    version: usize,
}

impl FakeNode {
    pub fn new(script: &[(u64, RolloutPhase)]) -> Self {
        let mut node = Self::of_release_0_1(script);
        node.set_state(json!({}));
        node
    }

    pub fn of_release_0_1(script: &[(u64, RolloutPhase)]) -> Self {
        let conditions = ["Ready", CONDITION]
            .map(|kind| json!({"type": kind, "status": "True", "lastHeartbeatTime": NOON}));
        let object = json!({
            "metadata": {"annotations": {}},
            "status": {"conditions": conditions, "nodeInfo": {"kubeletVersion": "v1.33.4"}},
        });
        Self {
            object,
            script: script.into(),
            pods: Vec::new(),
            lease: None,
            requests: Vec::new(),
            is_at_work: false,
            version: 0,
        }
    }

    pub fn set_state(&mut self, mut state: Value) {
        state["agentVersion"] = "0.2.0".into();
        state["agentSha256"] = json!(Digest::of(""));
        self.annotate(NODE_STATE, Some(&state.to_string()));
    }

    pub fn condition(&mut self, kind: &str) -> &mut Value {
        let all = self.object["status"]["conditions"].as_array_mut().unwrap();
        all.iter_mut().find(|condition| condition["type"] == kind).unwrap()
    }

    pub fn go_offline(&mut self) {
        self.condition("Ready")["status"] = "Unknown".into();
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.object["metadata"]["annotations"][key].as_str()
    }

    pub fn annotate(&mut self, key: &str, value: Option<&str>) {
        let annotations = self.object["metadata"]["annotations"].as_object_mut().unwrap();
        let before = match value {
            Some(value) => annotations.insert(key.into(), value.into()),
            None => annotations.remove(key),
        };
        self.version += usize::from(before != value.map(Value::from));
        if let (REQUEST, Some(request)) = (key, value) {
            self.requests.push((request.into(), Instant::now()));
            self.is_at_work = true;
        }
    }

    fn work(&mut self) {
        if !self.is_at_work || self.condition("Ready")["status"] == "Unknown" {
            return;
        }
        let (request, asked) = self.requests.last().unwrap();
        let id = Request::parse(request).unwrap().id().map(Into::into);
        let due = self.script.iter().rfind(|(second, _)| *second <= asked.elapsed().as_secs());
        let Some((_, mut phase)) = due.cloned() else { return };
        let can_stop = matches!(phase, RolloutPhase::Downloading | RolloutPhase::Draining);
        if can_stop && self.annotation(REQUEST).is_none() && self.annotation(NODE_STATE).is_some() {
            phase = RolloutPhase::Cancelled;
        }
        if phase.is_outcome() {
            self.is_at_work = false;
            self.annotate(REQUEST, None);
        }
        if phase == RolloutPhase::Upgraded {
            self.object["status"]["nodeInfo"]["kubeletVersion"] = "v1.34.3".into();
        }
        let progress = RolloutProgress { id, phase, message: "why\u{1b}[2J".into() };
        self.annotate(PROGRESS, Some(&progress.annotation()));
    }

    fn read(&mut self, name: &str) -> Value {
        self.work();
        let mut object = self.object.clone();
        object["metadata"]["name"] = name.into();
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        object["metadata"]["labels"][HOSTNAME] = format!("host-{name}").into();
        object
    }
}

#[derive(Default)]
pub struct State {
    pub nodes: BTreeMap<String, FakeNode>,
    pub calls: usize,
    /// The caller may do nothing but get, list and patch Nodes.
    pub only_nodes: bool,
    /// The status of every answer, or of every answer to a patch.
    pub outage: Option<u16>,
    pub patch_error: Option<u16>,
    /// Another writer sets this request between the next read and its patch.
    pub rival: Option<String>,
}

impl State {
    fn answer(&mut self, head: &http::request::Parts, body: &[u8]) -> Result<Value, u16> {
        self.calls += 1;
        self.outage.map_or(Ok(()), Err)?;
        let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query: BTreeMap<_, _> = query.collect();
        let path = head.uri.path();
        let items: Vec<Value> = match path.rsplit('/').next().unwrap() {
            "version" => return Ok(json!({"gitVersion": "v1.34.3"})),
            "nodes" => self.nodes.iter_mut().map(|(name, node)| node.read(name)).collect(),
            "pods" | "leases" if self.only_nodes => return Err(403),
            "pods" => self.nodes[&query["fieldSelector"]["spec.nodeName=".len()..]].pods.clone(),
            "leases" => Vec::from_iter(self.nodes.iter().map(|(name, node)| {
                json!({"metadata": {"name": name}, "spec": {"renewTime": node.lease}})
            })),
            name if head.method == http::Method::PATCH => return self.patch(name, body),
            name => return Ok(self.nodes.get_mut(name).ok_or(404u16)?.read(name)),
        };
        let start: usize = query.get("continue").map_or(0, |token| token.parse().unwrap());
        let end = items.len().min(start + query["limit"].parse::<usize>().unwrap());
        let next = (end < items.len()).then(|| end.to_string());
        Ok(json!({"metadata": {"continue": next}, "items": items[start..end]}))
    }

    fn patch(&mut self, name: &str, body: &[u8]) -> Result<Value, u16> {
        self.patch_error.map_or(Ok(()), Err)?;
        let node = self.nodes.get_mut(name).unwrap();
        if let Some(request) = self.rival.take() {
            node.annotate(REQUEST, Some(&request));
        }
        let patch: Value = serde_json::from_slice(body).unwrap();
        let required = patch["metadata"]["resourceVersion"].as_str();
        if required.is_some_and(|required| required != node.version.to_string()) {
            return Err(409);
        }
        for (key, value) in patch["metadata"]["annotations"].as_object().unwrap() {
            node.annotate(key, value.as_str());
        }
        // The daemon sees the change only after its author has.
        let script = std::mem::take(&mut node.script);
        let object = node.read(name);
        node.script = script;
        Ok(object)
    }
}

#[derive(Clone)]
pub struct FakeCluster(Arc<Mutex<State>>);

impl FakeCluster {
    /// The nodes are named `n0`, `n1` and so on.
    pub fn of(nodes: impl IntoIterator<Item = FakeNode>) -> Self {
        let nodes = nodes.into_iter().enumerate().map(|(index, node)| (format!("n{index}"), node));
        Self(Arc::new(Mutex::new(State { nodes: nodes.collect(), ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn with<T>(&self, name: &str, work: impl FnOnce(&mut FakeNode) -> T) -> T {
        work(self.state().nodes.get_mut(name).unwrap())
    }

    pub fn admin(&self) -> Admin {
        let cluster = self.clone();
        let service = tower::service_fn(move |request| cluster.clone().serve(request));
        Admin::new(kube::Client::new(service, "default"))
    }

    async fn serve(self, request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await.unwrap();
        let (code, reply) = match self.state().answer(&head, &body) {
            Ok(reply) => (200, reply),
            Err(code) => {
                let reason = http::StatusCode::from_u16(code).unwrap().canonical_reason().unwrap();
                let reason = reason.replace(' ', "");
                (
                    code,
                    json!({"status": "Failure", "code": code, "reason": reason, "message": reason}),
                )
            }
        };
        let body = reply.to_string().into_bytes().into();
        Ok(http::Response::builder().status(code).body(body).unwrap())
    }
}
