//! The pod addresses that the host-local IPAM plugin has given out. It keeps a file for each, named
//! after the address, whose first line is the ID of the pod's sandbox.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::files;
use ipnet::Ipv4Net;
use model::components::pod_network::{IPAM_DIR, NETWORK};
use model::{Problem, Result};

use crate::images;

/// containerd may use the old CNI configuration for a moment longer.
const ATTEMPTS: usize = 5;

/// The sandbox that holds each address.
pub fn reservations() -> BTreeMap<Ipv4Addr, String> {
    reservations_in(&directory())
}

fn reservations_in(directory: &Path) -> BTreeMap<Ipv4Addr, String> {
    let read = |path: PathBuf| {
        let address = path.file_name()?.to_str()?.parse().ok()?;
        let text = std::fs::read_to_string(&path).unwrap_or_default();
        Some((address, text.lines().next().unwrap_or_default().trim().to_owned()))
    };
    files::list(directory).into_iter().filter_map(read).collect()
}

fn outside(directory: &Path, cidr: Option<Ipv4Net>) -> BTreeMap<Ipv4Addr, String> {
    let mut reservations = reservations_in(directory);
    reservations.retain(|address, _| !cidr.is_some_and(|cidr| cidr.contains(address)));
    reservations
}

fn directory() -> PathBuf {
    Path::new(IPAM_DIR).join(NETWORK)
}

/// The plugin would make its directory readable for all.
pub(super) fn keep_private() -> Result<()> {
    files::make_directory(Path::new(IPAM_DIR), 0o700)?;
    files::set_mode(Path::new(IPAM_DIR), 0o700)
}

pub(super) fn are_within(cidr: Option<Ipv4Net>) -> bool {
    outside(&directory(), cidr).is_empty()
}

/// Stops each pod whose address lies outside the node's pod CIDR, and kubelet starts it again in a
/// new sandbox. The CNI configuration must have the new CIDR already.
pub async fn recreate_pods_outside(cidr: Option<Ipv4Net>) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let reservations = outside(&directory(), cidr);
        if reservations.is_empty() {
            return Ok(());
        }
        tracing::warn!(
            "recreating {} pods whose addresses are no longer this node's",
            reservations.len()
        );
        images::wait_until_serving().await?;
        images::stop_pods(|id| reservations.values().any(|sandbox| sandbox == id)).await?;
        // The plugin has removed most. What is left belongs to sandboxes that were gone before.
        for (address, sandbox) in outside(&directory(), cidr) {
            if reservations.get(&address) == Some(&sandbox) {
                files::remove(&directory().join(address.to_string()))?;
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Err(Problem::new(
        "cannot move the pods to the node's new pod CIDR",
        "containerd goes on giving them addresses from the old one",
        "Check /etc/cni/net.d for a copy of the old configuration, then run `nodegraft repair`.",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reservations_outside_the_cidr_are_found() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["10.1.0.2", "10.1.1.2", "last_reserved_ip.0", "lock"] {
            std::fs::write(directory.path().join(name), "id\r\neth0").unwrap();
        }
        let found = |cidr: &str| outside(directory.path(), cidr.parse().ok());
        assert_eq!(found("10.1.0.0/24"), [([10, 1, 1, 2].into(), "id".into())].into());
        assert!(found("10.1.0.0/23").is_empty());
        assert_eq!(found("no CIDR").len(), 2);
    }
}
