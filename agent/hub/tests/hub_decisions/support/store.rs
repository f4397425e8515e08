//! The fake API server's objects, with resource versions, generations and a history for watches.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

pub const PEERS: &str = "overlaypeers";
pub const CLAIMS: &str = "overlayclaims";
pub const POOLS: &str = "overlaypools";
pub const CSRS: &str = "certificatesigningrequests";
pub const NODES: &str = "nodes";
pub const SECRETS: &str = "secrets";
pub const CONFIG_MAPS: &str = "configmaps";
pub const LEASES: &str = "leases";

/// An HTTP status and its reason.
pub type Refusal = (u16, &'static str);
pub const NOT_FOUND: Refusal = (404, "NotFound");
const CONFLICT: Refusal = (409, "Conflict");

#[derive(Clone, Default)]
pub struct Store {
    objects: BTreeMap<(String, String), Value>,
    /// An event's resource version is its position, counted from 1.
    history: Vec<Event>,
}

#[derive(Clone)]
pub struct Event {
    pub resource: String,
    pub kind: &'static str,
    pub object: Value,
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

impl Store {
    pub fn version(&self) -> usize {
        self.history.len()
    }

    pub fn events_after(&self, version: usize) -> &[Event] {
        self.history.get(version..).unwrap_or_default()
    }

    pub fn get(&self, resource: &str, name: &str) -> Result<Value, Refusal> {
        self.objects.get(&(resource.into(), name.into())).cloned().ok_or(NOT_FOUND)
    }

    pub fn list(&self, resource: &str) -> Vec<Value> {
        let of_resource = self.objects.iter().filter(|((other, _), _)| other == resource);
        of_resource.map(|(_, object)| object.clone()).collect()
    }

    pub fn create(
        &mut self,
        resource: &str,
        mut object: Value,
        uid: u64,
    ) -> Result<Value, Refusal> {
        if self.get(resource, name_of(&object)).is_ok() {
            return Err((409, "AlreadyExists"));
        }
        if let Some(Value::Object(texts)) = object.as_object_mut().unwrap().remove("stringData") {
            for (key, text) in texts {
                object["data"][key] = json!(ByteString(text.as_str().unwrap().into()));
            }
        }
        object["metadata"]["uid"] = json!(format!("uid-{uid}"));
        object["metadata"]["generation"] = json!(1);
        if object["metadata"]["creationTimestamp"].is_null() {
            object["metadata"]["creationTimestamp"] = json!(format!("{:.0}", Timestamp::now()));
        }
        Ok(self.commit(resource, "ADDED", object))
    }

    pub fn replace(&mut self, resource: &str, mut object: Value) -> Result<Value, Refusal> {
        let stored = self.get(resource, name_of(&object))?;
        if object["metadata"]["resourceVersion"] != stored["metadata"]["resourceVersion"] {
            return Err(CONFLICT);
        }
        let generation = stored["metadata"]["generation"].as_u64().unwrap();
        object["metadata"]["generation"] =
            json!(generation + u64::from(object["spec"] != stored["spec"]));
        Ok(self.commit(resource, "MODIFIED", object))
    }

    pub fn patch(&mut self, resource: &str, name: &str, patch: &Value) -> Result<Value, Refusal> {
        let mut object = self.get(resource, name)?;
        merge(&mut object, patch);
        self.replace(resource, object)
    }

    pub fn delete(
        &mut self,
        resource: &str,
        name: &str,
        preconditions: &Value,
    ) -> Result<Value, Refusal> {
        let stored = self.get(resource, name)?;
        for key in ["uid", "resourceVersion"] {
            if !preconditions[key].is_null() && preconditions[key] != stored["metadata"][key] {
                return Err(CONFLICT);
            }
        }
        Ok(self.commit(resource, "DELETED", stored))
    }

    fn commit(&mut self, resource: &str, kind: &'static str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = json!((self.version() + 1).to_string());
        let key = (resource.to_owned(), name_of(&object).to_owned());
        if kind == "DELETED" {
            self.objects.remove(&key);
        } else {
            self.objects.insert(key, object.clone());
        }
        self.history.push(Event { resource: resource.into(), kind, object: object.clone() });
        object
    }
}

/// RFC 7386.
fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else { return *target = patch.clone() };
    for (key, value) in fields {
        if !value.is_null() {
            merge(&mut target[key], value);
        } else if let Some(target) = target.as_object_mut() {
            target.remove(key);
        }
    }
}
