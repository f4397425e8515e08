//! A machine with no real-time clock boots in the past, and without its WAN it stays there.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::kubelet;

/// The last changes before a power cut may not have reached the disk.
const MARGIN: Duration = Duration::from_secs(60);

/// kubelet takes a pod's youngest container for its current one. It could never replace a dead one
/// from the future, so before it starts the clock is moved past them all.
pub async fn pass_containers(kubelet_root: &Path) {
    let Some(youngest) = youngest_container(kubelet_root) else { return };
    let Ok(lag) = youngest.duration_since(SystemTime::now()) else { return };
    if !matches!(kubelet::look().await, Ok(None)) {
        return;
    }
    tracing::warn!("moving the clock forward, since a container is {lag:.0?} younger than it says");
    if let Err(problem) = host::clock::set(youngest + MARGIN) {
        tracing::warn!("{}", problem.one_line());
    }
}

/// kubelet makes a file in a container's directory whenever it creates that container.
fn youngest_container(kubelet_root: &Path) -> Option<SystemTime> {
    let entries = |directory: &Path| std::fs::read_dir(directory).into_iter().flatten().flatten();
    let pods = entries(&kubelet_root.join("pods"));
    let containers = pods.flat_map(|pod| entries(&pod.path().join("containers")));
    containers.filter_map(|directory| directory.metadata().ok()?.modified().ok()).max()
}
