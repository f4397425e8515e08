//! The names of the saved objects.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Pod,
    Node,
    ConfigMap,
    Secret,
    PersistentVolumeClaim,
    PersistentVolume,
    /// All those of a namespace are saved as one list.
    Service,
    RuntimeClass,
    #[serde(rename = "CSIDriver")]
    CsiDriver,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::Pod,
        Self::Node,
        Self::ConfigMap,
        Self::Secret,
        Self::PersistentVolumeClaim,
        Self::PersistentVolume,
        Self::Service,
        Self::RuntimeClass,
        Self::CsiDriver,
    ];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::RuntimeClass => "node.k8s.io/v1",
            Self::CsiDriver => "storage.k8s.io/v1",
            _ => "v1",
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Pod => "pods",
            Self::Node => "nodes",
            Self::ConfigMap => "configmaps",
            Self::Secret => "secrets",
            Self::PersistentVolumeClaim => "persistentvolumeclaims",
            Self::PersistentVolume => "persistentvolumes",
            Self::Service => "services",
            Self::RuntimeClass => "runtimeclasses",
            Self::CsiDriver => "csidrivers",
        }
    }

    /// As in an object's `kind`.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub kind: Kind,
    /// Empty for a kind that has none.
    pub namespace: String,
    /// Empty for a list.
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.into(), name: name.into() }
    }

    /// Where the API server has it.
    pub fn path(&self) -> String {
        let version = self.kind.api_version();
        let mut path = format!("/{}/{version}", if version.contains('/') { "apis" } else { "api" });
        if !self.namespace.is_empty() {
            path += &format!("/namespaces/{}", self.namespace);
        }
        path += &format!("/{}", self.kind.plural());
        if !self.name.is_empty() {
            path += &format!("/{}", self.name);
        }
        path
    }
}
