//! What the stand-in answers. Whatever kubelet can start pods without is unavailable, as it is in
//! truth. So it reviews no token and allows no request to kubelet's own port.

use std::collections::BTreeMap;

use http::{Method, StatusCode, Uri};
use model::Result;
use model::autonomy::AutonomySettings;
use serde_json::{Value, json};

use super::tokens;
use crate::saved::{Key, Kind, Store, items};

pub struct SavedApi<'a> {
    pub store: Store,
    pub settings: &'a AutonomySettings,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Json(StatusCode, Value),
    /// A watch on which nothing ever happens.
    Silence,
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

impl SavedApi<'_> {
    pub fn answer(&self, method: &Method, uri: &Uri, body: Value) -> Reply {
        let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query = BTreeMap::from_iter(query.into_owned());
        let (namespace, segments) = split(uri.path());
        let kind = Kind::ALL.into_iter().find(|kind| segments.first() == Some(&kind.plural()));
        let reply = match (method.as_str(), kind, &segments[..]) {
            ("GET", Some(kind), [_]) => self.list(kind, namespace, &query),
            // kubelet reports each pod's status anew once it is back with the cluster.
            ("GET", Some(kind), [_, name])
            | ("PATCH", Some(kind @ Kind::Pod), [_, name, "status"]) => {
                self.get(&Key::new(kind, namespace, name))
            }
            ("POST", _, ["serviceaccounts", _, "token"]) => self.token(namespace, body),
            // Each refusal would be a line in the journal.
            ("POST", _, ["events"]) => Ok(Reply::Json(StatusCode::CREATED, body)),
            ("PATCH", _, ["events", _]) => Ok(failure(StatusCode::NOT_FOUND, "NotFound")),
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
            return Ok(Reply::Silence);
        }
        let selector = query.get("fieldSelector").map_or("", String::as_str);
        let mut objects = match selector.strip_prefix("metadata.name=") {
            Some(name) => Vec::from_iter(self.store.get(&Key::new(kind, namespace, name))?),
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

    fn served(&self, kind: Kind, mut object: Value) -> Value {
        object["apiVersion"] = kind.api_version().into();
        object["kind"] = kind.name().into();
        object["metadata"]["resourceVersion"] = "1".into();
        if kind == Kind::Pod && self.settings.may_change_pull_policy {
            use_local_images(&mut object);
        }
        object
    }

    /// Whether a container that ends would wait for its registry.
    pub fn has_pod_that_always_pulls(&self) -> bool {
        let mut pods = self.all(Kind::Pod).into_iter();
        self.settings.may_change_pull_policy && pods.any(|mut pod| use_local_images(&mut pod))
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

/// Says whether that has changed the pod.
fn use_local_images(pod: &mut Value) -> bool {
    let mut has_changed = false;
    for list in ["/spec/initContainers", "/spec/containers"] {
        let containers = pod.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for container in containers.filter(|container| container["imagePullPolicy"] == "Always") {
            container["imagePullPolicy"] = "IfNotPresent".into();
            has_changed = true;
        }
    }
    has_changed
}
