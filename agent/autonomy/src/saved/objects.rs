//! What is kept of an object, and which others it needs. Objects stay JSON, so that no field is lost
//! which only a newer Kubernetes has.

use std::collections::BTreeSet;

use model::names::is_dns_name;
use serde_json::{Value, json};

use super::key::{Key, Kind};

/// The elements of a list that may be missing.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn only(object: &Value, fields: &[&str]) -> Value {
    let kept =
        fields.iter().filter_map(|&field| Some((field.to_owned(), object.get(field)?.clone())));
    Value::Object(kept.collect())
}

/// Leaves out all that changes while the object's use stays the same, so that it is written seldom.
pub fn slim(kind: Kind, object: &Value) -> Value {
    match kind {
        Kind::Pod => {
            let mut metadata = object["metadata"].clone();
            if let Some(fields) = metadata.as_object_mut() {
                fields.remove("managedFields");
                fields.remove("resourceVersion");
            }
            let status = only(&object["status"], &["phase", "reason", "startTime", "qosClass"]);
            json!({"metadata": metadata, "spec": object["spec"], "status": status})
        }
        // Without its taints it turns no pod away. Without its attachments no network disk is mounted,
        // which the cluster may have given to another node since.
        Kind::Node => json!({
            "metadata": only(&object["metadata"], &["name", "uid", "labels"]),
            "status": only(&object["status"], &["addresses", "capacity", "allocatable"]),
        }),
        Kind::Service => {
            let service = |service: &Value| {
                let metadata = only(&service["metadata"], &["name", "namespace", "uid"]);
                json!({"metadata": metadata, "spec": only(&service["spec"], &["clusterIP", "ports"])})
            };
            json!({"items": Vec::from_iter(items(&object["items"]).map(service))})
        }
        _ => {
            let mut slim = object.clone();
            // kubelet checks that the claim of an ephemeral volume is its pod's.
            slim["metadata"] =
                only(&object["metadata"], &["name", "namespace", "uid", "ownerReferences"]);
            slim
        }
    }
}

/// What kubelet asks for once it has this object.
pub fn references(key: &Key, object: &Value) -> BTreeSet<Key> {
    let spec = &object["spec"];
    let mut found = BTreeSet::new();
    let mut add = |kind, namespace: &str, name: &Value| {
        let name = name.as_str().filter(|name| !name.is_empty());
        found.extend(name.map(|name| Key::new(kind, namespace, name)));
    };
    match key.kind {
        Kind::Pod => return of_pod(key, spec),
        Kind::PersistentVolumeClaim => add(Kind::PersistentVolume, "", &spec["volumeName"]),
        Kind::PersistentVolume => {
            add(Kind::CsiDriver, "", &spec["csi"]["driver"]);
            for field in ["nodeStageSecretRef", "nodePublishSecretRef"] {
                let secret = &spec["csi"][field];
                add(
                    Kind::Secret,
                    secret["namespace"].as_str().unwrap_or_default(),
                    &secret["name"],
                );
            }
        }
        _ => {}
    }
    found
}

fn of_pod(pod: &Key, spec: &Value) -> BTreeSet<Key> {
    let mut local = Vec::from_iter(
        items(&spec["imagePullSecrets"]).map(|secret| (Kind::Secret, &secret["name"])),
    );
    let mut global =
        vec![(Kind::Node, &spec["nodeName"]), (Kind::RuntimeClass, &spec["runtimeClassName"])];
    // Containers get these in their environment.
    let mut found = BTreeSet::from([Key::new(Kind::Service, "default", "")]);
    if spec["enableServiceLinks"] != false {
        found.insert(Key::new(Kind::Service, &pod.namespace, ""));
    }
    for list in ["initContainers", "containers", "ephemeralContainers"] {
        for container in items(&spec[list]) {
            for source in items(&container["envFrom"]) {
                local.push((Kind::ConfigMap, &source["configMapRef"]["name"]));
                local.push((Kind::Secret, &source["secretRef"]["name"]));
            }
            for variable in items(&container["env"]) {
                local.push((Kind::ConfigMap, &variable["valueFrom"]["configMapKeyRef"]["name"]));
                local.push((Kind::Secret, &variable["valueFrom"]["secretKeyRef"]["name"]));
            }
        }
    }
    for volume in items(&spec["volumes"]) {
        local.extend([
            (Kind::ConfigMap, &volume["configMap"]["name"]),
            (Kind::Secret, &volume["secret"]["secretName"]),
            (Kind::Secret, &volume["csi"]["nodePublishSecretRef"]["name"]),
            (Kind::PersistentVolumeClaim, &volume["persistentVolumeClaim"]["claimName"]),
        ]);
        global.push((Kind::CsiDriver, &volume["csi"]["driver"]));
        for source in items(&volume["projected"]["sources"]) {
            local.push((Kind::ConfigMap, &source["configMap"]["name"]));
            local.push((Kind::Secret, &source["secret"]["name"]));
        }
        if let (Some(_), Some(name)) = (volume.get("ephemeral"), volume["name"].as_str()) {
            let claim = format!("{}-{name}", pod.name);
            found.insert(Key::new(Kind::PersistentVolumeClaim, &pod.namespace, &claim));
        }
    }
    for (namespace, names) in [(pod.namespace.as_str(), local), ("", global)] {
        let named = names.into_iter().filter_map(|(kind, name)| Some((kind, name.as_str()?)));
        // The API server does not check the names of image pull secrets, and kubelet passes over a bad one.
        let named = named.filter(|&(kind, name)| kind == Kind::CsiDriver || is_dns_name(name));
        found.extend(named.map(|(kind, name)| Key::new(kind, namespace, name)));
    }
    found
}
