//! The pod addresses that the host-local IPAM plugin has given out. It keeps a file for each, named
//! after the address, whose first line is the ID of the pod's sandbox.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::Ipv4Net;
use model::components::pod_network::{IPAM_DIR, NETWORK};
use model::{Problem, Result};

use crate::images;
use artifacts::files;

/// containerd may use the old CNI configuration for a moment longer.
const ATTEMPTS: usize = 5;

fn outside(directory: &Path, range: Option<Ipv4Net>) -> Vec<PathBuf> {
    let is_outside = |path: &PathBuf| {
        let address = path.file_name().and_then(|name| name.to_str()?.parse::<Ipv4Addr>().ok());
        address.is_some_and(|address| !range.is_some_and(|range| range.contains(&address)))
    };
    files::list(directory).into_iter().filter(is_outside).collect()
}

fn directory() -> PathBuf {
    Path::new(IPAM_DIR).join(NETWORK)
}

pub(super) fn are_within(range: Option<Ipv4Net>) -> bool {
    outside(&directory(), range).is_empty()
}

/// Stops each pod whose address lies outside the node's range, and kubelet starts it again in a
/// new sandbox. The CNI configuration must have the new range already.
pub async fn recreate_pods_outside(range: Option<Ipv4Net>) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let leases = outside(&directory(), range);
        if leases.is_empty() {
            return Ok(());
        }
        tracing::warn!(
            "recreating {} pods whose addresses are no longer this node's",
            leases.len()
        );
        let sandbox = |lease: &PathBuf| {
            let text = std::fs::read_to_string(lease).ok()?;
            Some(text.lines().next()?.trim().to_owned())
        };
        let sandboxes: Vec<String> = leases.iter().filter_map(sandbox).collect();
        images::wait_until_serving().await?;
        images::stop_pods(|id| sandboxes.iter().any(|sandbox| sandbox == id)).await?;
        // The plugin has removed most. What is left belongs to sandboxes that were gone before.
        for lease in &leases {
            if sandbox(lease).is_none_or(|id| sandboxes.contains(&id)) {
                files::remove(lease)?;
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Err(Problem::new(
        "cannot move the pods to the node's new range",
        "containerd goes on giving them addresses from the old one",
        "Check /etc/cni/net.d for a copy of the old configuration, then run `nodegraft repair`.",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_leases_outside_the_range_are_found() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["10.1.0.2", "10.1.1.2", "last_reserved_ip.0", "lock"] {
            std::fs::write(directory.path().join(name), "id\r\neth0").unwrap();
        }
        let found = |range: &str| outside(directory.path(), range.parse().ok());
        assert_eq!(found("10.1.0.0/24"), [directory.path().join("10.1.1.2")]);
        assert!(found("10.1.0.0/23").is_empty());
        assert_eq!(found("no range").len(), 2);
    }
}
