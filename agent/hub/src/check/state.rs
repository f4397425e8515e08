//! The checks `records` and `ca-secret`: what a running hub restores by itself.

use std::path::Path;

use cluster::overlay_peers::backup::{Backup, BackupConfigMap};
use cluster::overlay_peers::{HubClient, Records};
use model::Result;
use model::health::Check;

use crate::control::backup::RECORDS_FILE;
use crate::control::ca_secret::CaSecret;
use crate::control::{StateDir, records};

const NAMES: [&str; 2] = ["records", "ca-secret"];

pub async fn stored_state(cluster: Option<&HubClient>, state_dir: &Path) -> [Check; 2] {
    let Some(cluster) = cluster else {
        return NAMES.map(|name| Check::skipped(name, "the hub cannot read it"));
    };
    let state_dir = match StateDir::open(state_dir, cluster).await {
        Ok(state_dir) => state_dir,
        Err(problem) => return NAMES.map(|name| Check::new(name, Err(problem.clone()))),
    };
    let counted = count_records(&cluster.client, &state_dir).await;
    let is_in_use = counted != Ok(0);
    let records =
        counted.map(|count| format!("the cluster has {count}, and none is known to be lost"));
    let ca_secret = CaSecret::new(cluster.client.clone(), state_dir).check(is_in_use).await;
    [Check::new("records", records), ca_secret]
}

async fn count_records(client: &kube::Client, state_dir: &StateDir) -> Result<usize> {
    let shared = BackupConfigMap::new(client.clone()).load().await?;
    let mut backup = state_dir.load::<Backup>(RECORDS_FILE).unwrap_or_default();
    let live = Records::new(client.clone()).list().await?;
    backup.merge(shared.unwrap_or_default(), &live);
    if backup.awaits_restore(&live) { Err(records::lost()) } else { Ok(live.len()) }
}
