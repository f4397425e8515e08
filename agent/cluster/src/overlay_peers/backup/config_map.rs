//! The copy of the backup in a ConfigMap, which serves a hub that has no disk of its own or has been
//! replaced.

use std::collections::BTreeMap;
use std::io::Read;

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use model::{Problem, Result};

use super::snapshot::Backup;
use crate::api_error::{is_conflict, status_code};
use crate::overlay_peers::api::{NAMESPACE, explain};

const NAME: &str = "nodegraft-overlay-backup";
/// A later format gets another key.
const KEY: &str = "records-v1.json.gz";
const MAX_UNPACKED_BYTES: u64 = 64 << 20;

pub struct BackupConfigMap(Api<ConfigMap>);

impl BackupConfigMap {
    pub fn new(client: kube::Client) -> Self {
        Self(Api::namespaced(client, NAMESPACE))
    }

    /// Also `None` without the permission to read it.
    pub async fn load(&self) -> Result<Option<Backup>> {
        match self.0.get(NAME).await {
            Ok(config_map) => Ok(unpack(&config_map)),
            Err(error) if matches!(status_code(&error), Some(403 | 404)) => Ok(None),
            Err(error) => Err(explain(error)),
        }
    }

    pub async fn save(&self, backup: &Backup) -> Result<()> {
        let params = PostParams::default();
        let written = match self.0.get_opt(NAME).await.map_err(explain)? {
            Some(stored) if unpack(&stored).is_some_and(|old| old.covers(backup)) => {
                return Ok(());
            }
            Some(mut stored) => {
                stored.binary_data.get_or_insert_default().insert(KEY.into(), pack(backup)?);
                self.0.replace(NAME, &params, &stored).await
            }
            None => {
                let new = ConfigMap {
                    metadata: ObjectMeta { name: Some(NAME.into()), ..ObjectMeta::default() },
                    binary_data: Some(BTreeMap::from([(KEY.into(), pack(backup)?)])),
                    ..ConfigMap::default()
                };
                self.0.create(&params, &new).await
            }
        };
        match written {
            // Another replica has written the same change.
            Err(error) if is_conflict(&error) => Ok(()),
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
    GzDecoder::new(&packed.0[..]).take(MAX_UNPACKED_BYTES).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}
