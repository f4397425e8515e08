//! The copies that a hub keeps on its own disk. Those that it wrote for another cluster are never
//! used.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use artifacts::files;
use artifacts::store::{self, Stored};
use cluster::api_error::status_code;
use cluster::overlay_peers::{HubClient, explain};
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use model::{Problem, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const STATE_DIR: &str = "/var/lib/nodegraft-hub";
const FORMAT: u32 = 1;
const CLUSTER_CHECK_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct StateDir {
    path: PathBuf,
    address: String,
    /// Known once the hub has the permission to read it.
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
struct StateFile<T> {
    cluster: ClusterId,
    content: T,
}

impl StateDir {
    pub async fn open(path: &Path, cluster: &HubClient) -> Result<Self> {
        let state_dir = Self {
            path: path.to_owned(),
            address: address_of(&cluster.endpoint),
            uid: Arc::default(),
            namespaces: Api::all(cluster.client.clone()),
        };
        state_dir.check_cluster().await?;
        Ok(state_dir)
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
            Err(error) if status_code(&error) == Some(403) => return Ok(false),
            Err(error) => return Err(explain(error)),
        };
        Ok(*self.uid.get_or_init(|| uid.clone()) != uid)
    }

    /// A running hub must restore nothing into another cluster than the one that it started in.
    pub async fn check_cluster(&self) -> Result<()> {
        if self.is_replaced().await? { Err(self.replacement()) } else { Ok(()) }
    }

    pub async fn until_cluster_is_replaced(&self) -> Problem {
        while !self.is_replaced().await.unwrap_or(false) {
            tokio::time::sleep(CLUSTER_CHECK_INTERVAL).await;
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
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let file = store::load::<StateFile<T>>(&self.path.join(name), FORMAT);
        let file = file.unwrap_or_else(|problem| {
            tracing::warn!("{}: {}", problem.what, problem.cause);
            None
        });
        file.filter(|file| file.cluster.matches(&self.cluster())).map(|file| file.content)
    }

    pub fn save<T: Serialize>(&self, name: &str, content: &T) -> Result<()> {
        store::save(&self.path.join(name), FORMAT, &StateFile { cluster: self.cluster(), content })
    }

    /// Like [`Self::save`], but first moves a file with other content aside, and says where to.
    pub fn save_keeping_earlier<T>(&self, name: &str, content: &T) -> Result<Option<PathBuf>>
    where
        T: Serialize + DeserializeOwned + PartialEq,
    {
        let path = self.path.join(name);
        let kept = match store::inspect::<StateFile<T>>(&path, FORMAT)? {
            Stored::Missing => None,
            Stored::Found(file) if file.content == *content => None,
            _ => Some(files::set_aside(&path)?),
        };
        self.save(name, content)?;
        Ok(kept)
    }
}

#[cfg(test)]
mod tests {
    use cluster::overlay_peers::backup::Backup;

    use super::*;
    use crate::control::ca::CaKeys;

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<StateFile<Backup>>("2/hub-records.json");
        test_support::formats::assert_kept::<StateFile<CaKeys>>("2/hub-ca.json");
    }
}
