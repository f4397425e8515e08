//! Where a hub keeps copies: on its own disk, and for the records also in a ConfigMap, which serves
//! a hub that has no disk of its own or has been replaced.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use host::store;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use model::{Problem, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::{NAMESPACE, explain};
use crate::backup::Backup;

const FORMAT: u32 = 1;
pub const RECORDS_FILE: &str = "/var/lib/nodegraft-hub/records.json";
pub const CA_FILE: &str = "/var/lib/nodegraft-hub/ca.json";
pub const CONFIG_MAP: &str = "nodegraft-overlay-backup";
/// A later format gets another key.
const KEY: &str = "records-v1.json.gz";

/// The hub's files for one cluster. Those that it wrote for another are never used.
#[derive(Clone)]
pub struct Disk {
    cluster: String,
}

#[derive(Serialize, Deserialize)]
struct File<T> {
    cluster: String,
    content: T,
}

impl Disk {
    pub fn of(endpoint: &http::Uri) -> Self {
        Self { cluster: endpoint.host().unwrap_or_default().to_ascii_lowercase() }
    }

    /// A copy that cannot be read does not stop the hub.
    pub fn load<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let file = store::load::<File<T>>(Path::new(path), FORMAT).unwrap_or_else(|problem| {
            tracing::warn!("{}: {}", problem.what, problem.cause);
            None
        });
        file.filter(|file| file.cluster == self.cluster).map(|file| file.content)
    }

    pub fn save<T: Serialize>(&self, path: &str, content: &T) -> Result<()> {
        store::save(Path::new(path), FORMAT, &File { cluster: self.cluster.clone(), content })
    }
}

pub struct SharedBackup(Api<ConfigMap>);

impl SharedBackup {
    pub fn new(client: kube::Client) -> Self {
        Self(Api::namespaced(client, NAMESPACE))
    }

    /// Also `None` without the right to read it.
    pub async fn load(&self) -> Result<Option<Backup>> {
        match self.0.get(CONFIG_MAP).await {
            Ok(config_map) => Ok(unpack(&config_map)),
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(None),
            Err(error) => Err(explain(error)),
        }
    }

    pub async fn save(&self, backup: &Backup) -> Result<()> {
        let options = PostParams::default();
        let written = match self.0.get_opt(CONFIG_MAP).await.map_err(explain)? {
            Some(stored) if unpack(&stored).is_some_and(|old| old.covers(backup)) => {
                return Ok(());
            }
            Some(mut stored) => {
                stored.binary_data.get_or_insert_default().insert(KEY.into(), pack(backup)?);
                self.0.replace(CONFIG_MAP, &options, &stored).await
            }
            None => {
                let new = ConfigMap {
                    metadata: ObjectMeta { name: Some(CONFIG_MAP.into()), ..ObjectMeta::default() },
                    binary_data: Some(BTreeMap::from([(KEY.into(), pack(backup)?)])),
                    ..ConfigMap::default()
                };
                self.0.create(&options, &new).await
            }
        };
        match written {
            // Another replica has written the same change.
            Err(error) if crate::api::is_conflict(&error) => Ok(()),
            written => written.map(drop).map_err(explain),
        }
    }
}

/// A ConfigMap holds 1 MiB.
fn pack(backup: &Backup) -> Result<ByteString> {
    let json = serde_json::to_vec(backup).expect("a backup is plain data");
    let mut packed = Vec::new();
    GzEncoder::new(&json[..], Compression::fast()).read_to_end(&mut packed).map_err(|error| {
        Problem::new("cannot compress the backup", error.to_string(), "Report this as a bug.")
    })?;
    Ok(ByteString(packed))
}

fn unpack(config_map: &ConfigMap) -> Option<Backup> {
    let packed = config_map.binary_data.as_ref()?.get(KEY)?;
    let mut json = Vec::new();
    GzDecoder::new(&packed.0[..]).take(64 << 20).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}
