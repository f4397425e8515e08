//! What the stand-in answers. Whatever kubelet can start pods without is unavailable, as it is in
//! truth. So it reviews no token and allows no request to kubelet's own port.

use std::collections::{BTreeMap, BTreeSet};

use http::{Method, StatusCode, Uri};
use model::Result;
use model::autonomy::AutonomySettings;
use serde_json::{Value, json};

use super::devices::{self, DevicePlugins};
use super::tokens;
use crate::saved::{Key, Kind, Store, items};

pub struct SavedApi<'a> {
    pub store: Store,
    pub settings: &'a AutonomySettings,
    pub plugins: DevicePlugins,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Json(StatusCode, Value),
    /// A watch on which nothing ever happens.
    Silence,
    /// The watch of pods, which brings those that [`SavedApi::pods`] gains.
    LatePods,
}

fn failure(code: StatusCode, reason: &str) -> Reply {
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code.as_u16(),
        "reason": reason,
        "message": "the API server is out of reach, and this node runs on saved state",
    });
    Reply::Json(code, status)
}

fn unavailable() -> Reply {
    failure(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable")
}

/// The namespace, and the segments from the resource on.
fn split(path: &str) -> (&str, Vec<&str>) {
    let prefix = if path.starts_with("/apis/") { 4 } else { 3 };
    let segments = Vec::from_iter(path.split('/').skip(prefix));
    match segments[..] {
        ["namespaces", namespace, _, ..] => (namespace, segments[2..].to_vec()),
        _ => ("", segments),
    }
}

impl<'a> SavedApi<'a> {
    pub fn new(store: Store, settings: &'a AutonomySettings) -> Self {
        Self { store, settings, plugins: DevicePlugins::default() }
    }

    pub fn answer(&self, method: &Method, uri: &Uri, body: Value) -> Reply {
        let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query = BTreeMap::from_iter(query.into_owned());
        let (namespace, segments) = split(uri.path());
        let kind = Kind::ALL.into_iter().find(|kind| segments.first() == Some(&kind.plural()));
        let reply = match (method.as_str(), kind, &segments[..]) {
            ("GET", Some(kind), [_]) => self.list(kind, namespace, &query),
            // kubelet reports each status anew once it is back with the cluster.
            ("GET", Some(kind), [_, name])
            | ("PATCH", Some(kind @ (Kind::Pod | Kind::Node)), [_, name, "status"]) => {
                self.get(&Key::new(kind, namespace, name))
            }
            ("POST", _, ["serviceaccounts", _, "token"]) => self.token(namespace, body),
            // kubelet drops a CSI driver that it cannot enter in the CSINode. And each refusal of an
            // event would be a line in the journal.
            ("POST", _, ["csinodes" | "events"]) => Ok(Reply::Json(StatusCode::CREATED, body)),
            ("PUT", _, ["csinodes", _]) => Ok(Reply::Json(StatusCode::OK, body)),
            ("GET", _, ["csinodes", _]) | ("PATCH", _, ["events", _]) => {
                Ok(failure(StatusCode::NOT_FOUND, "NotFound"))
            }
            _ => Ok(unavailable()),
        };
        reply.unwrap_or_else(|_| unavailable())
    }

    fn get(&self, key: &Key) -> Result<Reply> {
        Ok(match self.store.get(key)? {
            Some(object) => Reply::Json(StatusCode::OK, self.served(key.kind, object)),
            None => failure(StatusCode::NOT_FOUND, "NotFound"),
        })
    }

    fn list(&self, kind: Kind, namespace: &str, query: &BTreeMap<String, String>) -> Result<Reply> {
        // A client that hears this asks for a plain list.
        if query.contains_key("sendInitialEvents") {
            return Ok(failure(StatusCode::BAD_REQUEST, "BadRequest"));
        }
        if query.contains_key("watch") {
            return Ok(if kind == Kind::Pod { Reply::LatePods } else { Reply::Silence });
        }
        let selector = query.get("fieldSelector").map_or("", String::as_str);
        let mut objects = match selector.strip_prefix("metadata.name=") {
            Some(name) => Vec::from_iter(self.store.get(&Key::new(kind, namespace, name))?),
            None if kind == Kind::Pod => self.pods(),
            None => self.all(kind),
        };
        if kind == Kind::Service {
            objects = objects.iter().flat_map(|list| items(&list["items"])).cloned().collect();
        }
        let list = json!({
            "apiVersion": kind.api_version(),
            "kind": format!("{}List", kind.name()),
            "metadata": {"resourceVersion": "1"},
            "items": Vec::from_iter(objects.into_iter().map(|object| self.served(kind, object))),
        });
        Ok(Reply::Json(StatusCode::OK, list))
    }

    fn all(&self, kind: Kind) -> Vec<Value> {
        self.store.keys(kind).filter_map(|key| self.store.get(key).ok()?).collect()
    }

    /// kubelet fails a pod for good whose devices it does not have yet, and a device plugin may itself
    /// be a pod. So such a pod is left out until its plugin has registered.
    pub fn pods(&self) -> Vec<Value> {
        let mut pods = self.all(Kind::Pod);
        pods.retain(|pod| !devices::resources_of(pod).any(|name| self.plugins.is_awaited(name)));
        pods.into_iter().map(|pod| self.served(Kind::Pod, pod)).collect()
    }

    fn served(&self, kind: Kind, mut object: Value) -> Value {
        object["apiVersion"] = kind.api_version().into();
        object["kind"] = kind.name().into();
        object["metadata"]["resourceVersion"] = "1".into();
        if kind == Kind::Pod && self.settings.may_change_pull_policy {
            use_local_images(&mut object);
        }
        object
    }

    /// Those that should be running, and would wait for their registry once they ended. Each is given by
    /// its pod's UID and its own name.
    pub fn containers_that_always_pull(&self) -> BTreeSet<(String, String)> {
        let mut found = BTreeSet::new();
        for pod in self.all(Kind::Pod) {
            let is_over = pod["metadata"].get("deletionTimestamp").is_some()
                || pod["spec"]["restartPolicy"] == "Never"
                || matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
            if is_over || !self.settings.may_change_pull_policy {
                continue;
            }
            let sidecars = items(&pod["spec"]["initContainers"])
                .filter(|container| container["restartPolicy"] == "Always");
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            for container in items(&pod["spec"]["containers"]).chain(sidecars) {
                if container["imagePullPolicy"] == "Always" {
                    found.insert((text(&pod["metadata"]["uid"]), text(&container["name"])));
                }
            }
        }
        found
    }

    fn token(&self, namespace: &str, request: Value) -> Result<Reply> {
        let name = request["spec"]["boundObjectRef"]["name"].as_str().unwrap_or_default();
        let Some(pod) = self.store.get(&Key::new(Kind::Pod, namespace, name))? else {
            return Ok(unavailable());
        };
        Ok(Reply::Json(
            StatusCode::CREATED,
            tokens::grant(request, &pod, &self.settings.kubelet_root),
        ))
    }
}

fn use_local_images(pod: &mut Value) {
    for list in ["/spec/initContainers", "/spec/containers"] {
        let containers = pod.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for container in containers.filter(|container| container["imagePullPolicy"] == "Always") {
            container["imagePullPolicy"] = "IfNotPresent".into();
        }
    }
}
