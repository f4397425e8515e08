//! A Kubernetes API server in this process. A hub's requests are held to the RBAC rules of the
//! manifest that is applied, and each takes a few seeded milliseconds, so that writers race.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::overlay_peers::{NAMESPACE, PeerSpec, Records};
use http::{Method, Request, Response};
use k8s_openapi::api::rbac::v1::PolicyRule;
use overlay::lock;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::store::{CLAIMS, NODES, NOT_FOUND, PEERS, POOLS, Refusal, Store, name_of};

pub const FIRST_MANIFEST: &str = include_str!("../../../../../tests/lab/hub-manifest-0.1.yaml");
const CUSTOM_RESOURCES: [&str; 3] = [PEERS, CLAIMS, POOLS];
const WATCH_LENGTH: Duration = Duration::from_secs(290);

#[derive(Clone)]
pub struct FakeApi {
    state: Arc<Mutex<ServerState>>,
    changed: watch::Sender<()>,
}

struct ServerState {
    store: Store,
    has_crds: bool,
    rules: Vec<PolicyRule>,
    /// Raised to cut every open watch off.
    epoch: u64,
    /// The resource whose watches lag, and until when.
    stalled: Option<(&'static str, Instant)>,
    last_uid: u64,
    conflicts: usize,
    /// By resource.
    calls: BTreeMap<String, usize>,
    /// The objects that lists have given, by resource.
    listed: BTreeMap<String, usize>,
    latency: fastrand::Rng,
}

/// One client's network path to the server.
#[derive(Clone)]
pub struct Link {
    pub client: kube::Client,
    is_up: watch::Sender<bool>,
}

impl Link {
    pub fn cut(&self) {
        self.is_up.send_replace(false);
    }

    pub fn restore(&self) {
        self.is_up.send_replace(true);
    }
}

/// What a request's method and URL say.
struct Call {
    verb: &'static str,
    /// With its subresource, as an RBAC rule names it.
    path: String,
    resource: String,
    name: String,
    query: BTreeMap<String, String>,
}

impl Call {
    fn parse(method: &Method, uri: &http::Uri) -> Self {
        let mut segments: Vec<_> = uri.path().split('/').skip(1).collect();
        segments.drain(..if segments[0] == "api" { 2 } else { 3 });
        if segments[0] == "namespaces" && segments.len() > 2 {
            assert_eq!(segments[1], if segments[2] == "pods" { "default" } else { NAMESPACE });
            segments.drain(..2);
        }
        let pairs = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query: BTreeMap<_, _> = pairs.into_owned().collect();
        let name = segments.get(1).copied().unwrap_or_default().to_owned();
        let verb = match *method {
            Method::GET if query.contains_key("watch") => "watch",
            Method::GET if name.is_empty() => "list",
            Method::GET => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => panic!("{method} {uri}"),
        };
        let resource = segments[0].to_owned();
        let path = segments.get(2).map_or(resource.clone(), |sub| format!("{resource}/{sub}"));
        Self { verb, path, resource, name, query }
    }

    fn selects(&self, object: &Value) -> bool {
        let labels = self.query.get("labelSelector");
        if let Some((label, values)) = labels.and_then(|selector| selector.split_once(" notin ")) {
            let own = &object["metadata"]["labels"][label];
            return values.trim_matches(['(', ')']).split(',').all(|value| own != value);
        }
        let Some(selector) = self.query.get("fieldSelector") else { return true };
        let (field, value) = selector.split_once('=').unwrap();
        field.split('.').fold(object, |object, key| &object[key]) == value
    }
}

impl ServerState {
    fn allows(&self, verb: &str, path: &str, name: &str) -> bool {
        let has = |list: &[String], item: &str| list.iter().any(|listed| listed == item);
        self.rules.iter().any(|rule| {
            has(&rule.verbs, verb)
                && has(rule.resources.as_deref().unwrap_or_default(), path)
                && rule.resource_names.as_ref().is_none_or(|names| has(names, name))
        })
    }

    fn serves(&self, resource: &str) -> bool {
        self.has_crds || !CUSTOM_RESOURCES.contains(&resource)
    }

    fn authorize(&self, call: &Call, is_admin: bool) -> Result<(), Refusal> {
        let is_open_to_all = call.resource.starts_with("selfsubject");
        if !(is_admin || is_open_to_all || self.allows(call.verb, &call.path, &call.name)) {
            return Err((403, "Forbidden"));
        }
        if self.serves(&call.resource) { Ok(()) } else { Err(NOT_FOUND) }
    }

    fn create(&mut self, resource: &str, object: Value) -> Result<Value, Refusal> {
        self.last_uid += 1;
        self.store.create(resource, object, self.last_uid)
    }

    fn execute(&mut self, call: &Call, mut body: Value) -> Result<Value, Refusal> {
        let Call { resource, name, .. } = call;
        match (call.verb, resource.as_str()) {
            ("create", "selfsubjectreviews") => {
                body["status"] = json!({"userInfo": {"username": "hub"}});
                Ok(body)
            }
            ("create", "selfsubjectaccessreviews") => {
                let asked = &body["spec"]["resourceAttributes"];
                let field = |key: &str| asked[key].as_str().unwrap_or_default();
                let path = format!("{}/{}", field("resource"), field("subresource"));
                let allowed = self.allows(field("verb"), path.trim_end_matches('/'), field("name"));
                body["status"] = json!({"allowed": allowed});
                Ok(body)
            }
            ("get", _) => self.store.get(resource, name),
            ("list", _) => {
                let mut items = self.store.list(resource);
                items.retain(|object| call.selects(object));
                *self.listed.entry(call.resource.clone()).or_default() += items.len();
                let version = self.store.version().to_string();
                Ok(json!({"metadata": {"resourceVersion": version}, "items": items}))
            }
            ("create", _) => self.create(resource, body),
            ("update", _) => self.store.replace(resource, body),
            ("patch", _) => self.store.patch(resource, name, &body),
            ("delete", _) => self.store.delete(resource, name, &body["preconditions"]),
            (verb, _) => unreachable!("{verb}"),
        }
    }
}

fn response(outcome: Result<Value, Refusal>) -> Response<reqwest::Body> {
    let (code, body) = match outcome {
        Ok(object) => (200, object),
        Err((code, reason)) => (
            code,
            json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}),
        ),
    };
    Response::builder().status(code).body(body.to_string().into()).unwrap()
}

/// The server's side of the wire.
impl FakeApi {
    async fn delay(&self) {
        let millis = lock(&self.state).latency.u64(1..8);
        sleep(Duration::from_millis(millis)).await;
    }

    async fn handle(
        self,
        request: Request<kube::client::Body>,
        is_admin: bool,
        is_up: watch::Receiver<bool>,
    ) -> io::Result<Response<reqwest::Body>> {
        let call = Call::parse(request.method(), request.uri());
        let body = request.into_body().collect_bytes().await.unwrap();
        let body = if body.is_empty() { Value::Null } else { serde_json::from_slice(&body)? };
        self.delay().await;
        if !*is_up.borrow() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        *lock(&self.state).calls.entry(call.resource.clone()).or_default() += 1;
        let authorized = lock(&self.state).authorize(&call, is_admin);
        if authorized.is_ok() && call.verb == "watch" {
            return Ok(Response::new(self.watch(call, is_up)));
        }
        let outcome = self.change(|state| {
            let outcome = authorized.and_then(|()| state.execute(&call, body));
            state.conflicts += usize::from(matches!(outcome, Err((409, _))));
            outcome
        });
        self.delay().await;
        Ok(response(outcome))
    }

    fn watch(self, call: Call, is_up: watch::Receiver<bool>) -> reqwest::Body {
        let watch = Watch {
            version: call.query["resourceVersion"].parse().unwrap(),
            epoch: lock(&self.state).epoch,
            end: Instant::now() + WATCH_LENGTH,
            changed: self.changed.subscribe(),
            state: self.state.clone(),
            call,
            is_up,
        };
        let chunks = futures::stream::unfold(watch, |mut watch| async move {
            Some((io::Result::Ok(watch.next_lines().await?), watch))
        });
        reqwest::Body::wrap_stream(chunks)
    }

    fn change<T>(&self, change: impl FnOnce(&mut ServerState) -> T) -> T {
        let outcome = change(&mut lock(&self.state));
        self.changed.send_replace(());
        outcome
    }

    fn link(&self, is_admin: bool) -> Link {
        let api = self.clone();
        let is_up = watch::Sender::new(true);
        let link_state = is_up.clone();
        let service = tower::service_fn(move |request| {
            api.clone().handle(request, is_admin, link_state.subscribe())
        });
        Link { client: kube::Client::new(service, NAMESPACE), is_up }
    }
}

struct Watch {
    call: Call,
    version: usize,
    epoch: u64,
    end: Instant,
    state: Arc<Mutex<ServerState>>,
    changed: watch::Receiver<()>,
    is_up: watch::Receiver<bool>,
}

impl Watch {
    /// `None` at the end of the watch.
    async fn next_lines(&mut self) -> Option<String> {
        loop {
            let stalled = lock(&self.state).stalled;
            if let Some((resource, until)) = stalled
                && resource == self.call.resource
            {
                sleep_until(until).await;
            }
            let lines = self.take_lines()?;
            if !lines.is_empty() {
                return Some(lines);
            }
            let woken = async {
                tokio::select! {
                    _ = self.changed.changed() => {}
                    _ = self.is_up.changed() => {}
                }
            };
            timeout_at(self.end, woken).await.ok()?;
        }
    }

    fn take_lines(&mut self) -> Option<String> {
        let state = lock(&self.state);
        if state.epoch != self.epoch || !*self.is_up.borrow() {
            return None;
        }
        let mut lines = String::new();
        for event in state.store.events_after(self.version) {
            self.version += 1;
            if event.resource == self.call.resource && self.call.selects(&event.object) {
                lines += &format!("{}\n", json!({"type": event.kind, "object": event.object}));
            }
        }
        if lines.is_empty() && !state.serves(&self.call.resource) {
            return None;
        }
        Some(lines)
    }
}

/// What a test does to the cluster, and sees of it.
impl FakeApi {
    pub fn new() -> Self {
        Self::seeded(0)
    }

    pub fn seeded(seed: u64) -> Self {
        let state = ServerState {
            store: Store::default(),
            has_crds: false,
            rules: Vec::new(),
            epoch: 0,
            stalled: None,
            last_uid: 0,
            conflicts: 0,
            calls: BTreeMap::new(),
            listed: BTreeMap::new(),
            latency: fastrand::Rng::with_seed(seed),
        };
        let api = Self { state: Arc::new(Mutex::new(state)), changed: watch::Sender::default() };
        api.reset();
        api
    }

    /// Makes it a new cluster at the same address.
    pub fn reset(&self) {
        self.restore_etcd(Store::default());
        self.create("namespaces", json!({"metadata": {"name": "kube-system"}}));
        self.apply_manifest(cluster::manifest::HUB);
    }

    pub fn hub_link(&self) -> Link {
        self.link(false)
    }

    /// With every permission.
    pub fn admin(&self) -> Records {
        Records::new(self.link(true).client)
    }

    pub fn apply_manifest(&self, manifest: &str) {
        let objects = serde_yaml::Deserializer::from_str(manifest).map(Value::deserialize);
        let rules = objects.filter_map(|object| object.unwrap().get("rules").cloned());
        let rules =
            rules.flat_map(|rules| Vec::<PolicyRule>::deserialize(rules).unwrap()).collect();
        self.change(|state| {
            state.rules = rules;
            state.has_crds = true;
        });
    }

    /// Takes the hubs' permission for a resource away.
    pub fn forbid(&self, resource: &str) {
        let names =
            |rule: &PolicyRule| rule.resources.iter().flatten().any(|name| name == resource);
        self.change(|state| state.rules.retain(|rule| !names(rule)));
    }

    pub fn delete_crds(&self) {
        self.delete_custom_resources();
        self.change(|state| state.has_crds = false);
    }

    pub fn delete_custom_resources(&self) {
        CUSTOM_RESOURCES.iter().for_each(|resource| self.delete_all(resource));
    }

    pub fn snapshot_etcd(&self) -> Store {
        lock(&self.state).store.clone()
    }

    pub fn restore_etcd(&self, snapshot: Store) {
        self.change(|state| {
            state.store = snapshot;
            state.epoch += 1;
        });
    }

    pub fn stall_watches_of(&self, resource: &'static str, length: Duration) {
        self.change(|state| state.stalled = Some((resource, Instant::now() + length)));
    }

    /// How many writes have lost a race.
    pub fn conflicts(&self) -> usize {
        lock(&self.state).conflicts
    }

    pub fn objects_listed(&self, resource: &str) -> usize {
        lock(&self.state).listed.get(resource).copied().unwrap_or_default()
    }

    pub fn calls_for(&self, resource: &str) -> usize {
        lock(&self.state).calls.get(resource).copied().unwrap_or_default()
    }

    /// Each version that an object has had.
    pub fn history_of(&self, resource: &str, name: &str) -> Vec<Value> {
        let state = lock(&self.state);
        let events = state.store.events_after(0).iter();
        let own = events.filter(|it| it.resource == resource && name_of(&it.object) == name);
        own.map(|event| event.object.clone()).collect()
    }

    pub fn get(&self, resource: &str, name: &str) -> Option<Value> {
        lock(&self.state).store.get(resource, name).ok()
    }

    pub fn list(&self, resource: &str) -> Vec<Value> {
        lock(&self.state).store.list(resource)
    }

    pub fn create(&self, resource: &str, object: Value) {
        self.change(|state| state.create(resource, object)).unwrap();
    }

    pub fn patch(&self, resource: &str, name: &str, patch: Value) {
        self.change(|state| state.store.patch(resource, name, &patch)).unwrap();
    }

    pub fn delete(&self, resource: &str, name: &str) {
        self.change(|state| state.store.delete(resource, name, &Value::Null)).unwrap();
    }

    pub fn delete_all(&self, resource: &str) {
        self.list(resource).iter().for_each(|object| self.delete(resource, name_of(object)));
    }

    pub fn register_node(&self, name: &str) {
        self.create(NODES, json!({"metadata": {"name": name}}));
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.get(NODES, name).is_some()
    }

    /// Without the checkpoints, which hubs write as they go.
    pub fn peers(&self) -> BTreeMap<String, PeerSpec> {
        let entry = |record: Value| {
            let spec = PeerSpec::deserialize(&record["spec"]).unwrap();
            (name_of(&record).to_owned(), PeerSpec { checkpoint: None, ..spec })
        };
        self.list(PEERS).into_iter().map(entry).collect()
    }

    pub fn claims_of(&self, owner: &str) -> Vec<Value> {
        self.list(CLAIMS).into_iter().filter(|claim| claim["spec"]["owner"] == owner).collect()
    }

    /// Moves the start of every running quarantine into the past.
    pub fn age_quarantines(&self, minutes: i64) {
        for claim in self.list(CLAIMS).iter().filter(|claim| claim["spec"]["freedAt"].is_string()) {
            let aged = json!({"spec": {"freedAt": super::minutes_ago(minutes)}});
            self.patch(CLAIMS, name_of(claim), aged);
        }
    }
}
