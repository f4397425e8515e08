//! The copies that a hub keeps on its own disk.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use artifacts::files;
use artifacts::store::{self, Stored};
use cluster::overlay_peers::HubClient;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use model::{Problem, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::explain;

const FORMAT: u32 = 1;
pub const RECORDS_FILE: &str = "/var/lib/nodegraft-hub/records.json";
pub const CA_FILE: &str = "/var/lib/nodegraft-hub/ca.json";

/// The hub's files for one cluster. Those that it wrote for another are never used.
#[derive(Clone)]
pub struct Disk {
    address: String,
    /// Known once the hub has the right to read it.
    uid: Arc<OnceLock<String>>,
    namespaces: Api<Namespace>,
}

#[derive(Debug, Serialize, Deserialize)]
struct ClusterId {
    /// The API server's host and port.
    address: String,
    /// Of the namespace kube-system. It outlasts a CA rotation and an etcd restore, but no reset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    uid: Option<String>,
}

impl ClusterId {
    fn matches(&self, other: &Self) -> bool {
        let uids = self.uid.as_ref().zip(other.uid.as_ref());
        self.address == other.address && uids.is_none_or(|(ours, theirs)| ours == theirs)
    }
}

fn address_of(endpoint: &http::Uri) -> String {
    let host = endpoint.host().unwrap_or_default().to_ascii_lowercase();
    format!("{host}:{}", endpoint.port_u16().unwrap_or(443))
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    cluster: ClusterId,
    content: T,
}

impl Disk {
    pub async fn of(login: &HubClient) -> Result<Self> {
        let disk = Self {
            address: address_of(&login.endpoint),
            uid: Arc::default(),
            namespaces: Api::all(login.client.clone()),
        };
        disk.check_cluster().await.map(|()| disk)
    }

    fn cluster(&self) -> ClusterId {
        ClusterId { address: self.address.clone(), uid: self.uid.get().cloned() }
    }

    pub fn knows_cluster(&self) -> bool {
        self.uid.get().is_some()
    }

    async fn is_replaced(&self) -> Result<bool> {
        let uid = match self.namespaces.get_metadata("kube-system").await {
            Ok(namespace) => namespace.metadata.uid.unwrap_or_default(),
            Err(kube::Error::Api(status)) if status.code == 403 => return Ok(false),
            Err(error) => return Err(explain(error)),
        };
        Ok(*self.uid.get_or_init(|| uid.clone()) != uid)
    }

    /// A running hub must put nothing back into another cluster than the one that it started in.
    pub async fn check_cluster(&self) -> Result<()> {
        if self.is_replaced().await? { Err(self.replacement()) } else { Ok(()) }
    }

    pub async fn until_cluster_is_replaced(&self) -> Problem {
        while !self.is_replaced().await.unwrap_or(false) {
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
        self.replacement()
    }

    fn replacement(&self) -> Problem {
        Problem::new(
            format!("another cluster now answers at {}", self.address),
            "its namespace kube-system has another UID",
            "Start the hub again, and it begins a new overlay there.",
        )
    }

    /// A copy that cannot be read does not stop the hub.
    pub fn load<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let file = store::load::<File<T>>(Path::new(path), FORMAT).unwrap_or_else(|problem| {
            tracing::warn!("{}: {}", problem.what, problem.cause);
            None
        });
        file.filter(|file| file.cluster.matches(&self.cluster())).map(|file| file.content)
    }

    pub fn save<T: Serialize>(&self, path: &str, content: &T) -> Result<()> {
        store::save(Path::new(path), FORMAT, &File { cluster: self.cluster(), content })
    }

    /// Like [`Self::save`], but first moves a file with other content aside, and says where to.
    pub fn save_keeping_earlier<T>(&self, path: &str, content: &T) -> Result<Option<PathBuf>>
    where
        T: Serialize + DeserializeOwned + PartialEq,
    {
        let kept = match store::inspect::<File<T>>(Path::new(path), FORMAT)? {
            Stored::Missing => None,
            Stored::Found(file) if file.content == *content => None,
            _ => Some(files::set_aside(Path::new(path))?),
        };
        self.save(path, content).map(|()| kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(endpoint: &str, uid: Option<&str>) -> ClusterId {
        ClusterId { address: address_of(&endpoint.parse().unwrap()), uid: uid.map(Into::into) }
    }

    #[test]
    fn files_serve_only_the_cluster_that_they_were_written_for() {
        let written = cluster("https://api.test", Some("1"));
        assert!(written.matches(&cluster("https://API.test:443/", Some("1"))));
        assert!(written.matches(&cluster("https://api.test", None)));
        assert!(!written.matches(&cluster("https://api.test", Some("2"))));
        assert!(!written.matches(&cluster("https://api.test:6443", None)));
    }
}
