//! Keeps the store like the cluster.
//!
//! Only the pods are watched. A node would need a connection for each other object, so those are read
//! whenever a pod takes them in: when one of its containers starts, or kubelet changes its volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use model::{Digest, Result};
use serde_json::Value;

use super::key::{Key, Kind};
use super::objects::{self, items};
use super::store::Store;
use super::volumes;

pub struct Mirror {
    store: Store,
    kubelet_root: PathBuf,
    pods: BTreeMap<Key, Pod>,
}

struct Pod {
    /// Only until it is saved.
    object: Option<Value>,
    uid: String,
    /// Of what is saved of it.
    digest: Digest,
    references: BTreeSet<Key>,
    containers: Vec<Value>,
    volumes: Vec<PathBuf>,
    /// What it uses may have changed since that was last read.
    is_stale: bool,
}

fn key_of(pod: &Value) -> Key {
    let text = |field: &str| pod["metadata"][field].as_str().unwrap_or_default();
    Key::new(Kind::Pod, text("namespace"), text("name"))
}

impl Mirror {
    pub fn new(store: Store, kubelet_root: &Path) -> Self {
        Self { store, kubelet_root: kubelet_root.to_owned(), pods: BTreeMap::new() }
    }

    pub fn saved_pods(&self) -> usize {
        self.store.keys(Kind::Pod).count()
    }

    /// Takes in a pod as the cluster has it now.
    pub fn apply(&mut self, object: &Value) {
        let key = key_of(object);
        let slim = objects::slim(Kind::Pod, object);
        let statuses =
            ["initContainerStatuses", "containerStatuses"].map(|list| &object["status"][list]);
        let containers = statuses.into_iter().flat_map(items);
        let mut pod = Pod {
            uid: object["metadata"]["uid"].as_str().unwrap_or_default().into(),
            digest: Digest::of(slim.to_string()),
            references: objects::references(&key, &slim),
            containers: containers.map(|status| status["containerID"].clone()).collect(),
            volumes: Vec::new(),
            is_stale: true,
            object: Some(slim),
        };
        if let Some(old) = self.pods.remove(&key).filter(|old| old.uid == pod.uid) {
            pod.is_stale = old.is_stale
                || old.containers != pod.containers
                || old.references != pod.references;
            pod.volumes = old.volumes;
            if old.digest == pod.digest {
                pod.object = old.object;
            }
        }
        self.pods.insert(key, pod);
    }

    pub fn delete(&mut self, object: &Value) {
        self.pods.remove(&key_of(object));
    }

    /// Before the cluster's whole list is taken in.
    pub fn forget_pods(&mut self) {
        self.pods.clear();
    }

    /// Writes what has changed, and deletes what no pod uses. A pod is saved only after all that it
    /// uses. One that fails holds up no other, and is tried again at the next call.
    pub async fn save(&mut self, fetch: impl AsyncFn(&Key) -> Result<Option<Value>>) -> Result<()> {
        // What an unsaved pod has got so far stays, or each try would write it again.
        let in_use = self.pods.iter().flat_map(|(key, pod)| pod.references.iter().chain([key]));
        let mut outcome = self.store.keep_only(in_use);
        let mut fetched = BTreeMap::new();
        for (key, pod) in &mut self.pods {
            let volumes = volumes::versions(&self.kubelet_root, &pod.uid);
            let save_pod = async {
                let mut refreshed = Ok(());
                if pod.is_stale || volumes != pod.volumes {
                    refreshed =
                        save_all(&mut self.store, &pod.references, &mut fetched, &fetch).await;
                }
                let Some(object) = &pod.object else { return refreshed };
                // A pod that is saved already can go on with what it had, and a namesake cannot.
                let is_same = |saved: Value| saved["metadata"]["uid"] == pod.uid.as_str();
                if refreshed.is_ok() || self.store.get(key)?.is_some_and(is_same) {
                    self.store.put(key, object).await?;
                } else {
                    self.store.remove(key)?;
                }
                refreshed
            };
            match save_pod.await {
                Ok(()) => {
                    pod.object = None;
                    pod.volumes = volumes;
                    pod.is_stale = false;
                }
                Err(problem) => {
                    let what = format!("the pod {}/{} is not saved", key.namespace, key.name);
                    outcome = outcome.and(Err(problem.during(what)));
                }
            }
        }
        outcome
    }
}

/// `done` has the outcome for each object that an earlier pod has needed too.
async fn save_all(
    store: &mut Store,
    references: &BTreeSet<Key>,
    done: &mut BTreeMap<Key, Result<BTreeSet<Key>>>,
    fetch: &impl AsyncFn(&Key) -> Result<Option<Value>>,
) -> Result<()> {
    let mut next = Vec::from_iter(references.iter().cloned());
    while let Some(key) = next.pop() {
        if !done.contains_key(&key) {
            let save = async {
                let Some(object) = fetch(&key).await? else {
                    return store.remove(&key).map(|()| BTreeSet::new());
                };
                store.put(&key, &object).await.map(|()| objects::references(&key, &object))
            };
            let outcome = save.await;
            done.insert(key.clone(), outcome);
        }
        next.extend(done[&key].clone()?);
    }
    Ok(())
}
