//! Stops a copy of a node's disk that has the original's machine ID and firmware UUID.
//!
//! To the cluster the two are alike, so the network adapter decides which is the copy. A new adapter
//! alone stops nothing, and neither does a rival alone: it takes both.

use std::path::Path;
use std::time::Duration;

use host::units::{self, Unit};
use host::{files, images, interfaces, store};
use identity::Identity;
use model::Result;
use model::paths::{self, KUBELET_UNIT, OVERLAY_SOCKET_UNIT, OVERLAY_UNIT};
use serde::{Deserialize, Serialize};

use crate::admission::ClusterAccess;
use crate::name_claim;

const UPLINK: &str = "/var/lib/nodegraft/identity/uplink.json";
const FORMAT: u32 = 1;
/// A machine that has run this long on another adapter, with no rival, is the node, and has moved.
const SETTLED: Duration = Duration::from_secs(24 * 3600);
/// The kernel's `NET_ADDR_RANDOM`.
const RANDOM_MAC: &str = "1";

/// The interface that had the default route when the machine last claimed its name.
#[derive(Serialize, Deserialize)]
struct Uplink {
    /// Its MAC address. Where it has none that outlasts a boot, its IP address.
    address: String,
}

#[derive(Debug, PartialEq, Eq)]
enum Adapter {
    /// The node was joined by an earlier release, or with no default route.
    Unrecorded,
    Same,
    Other,
}

fn compare(recorded: Option<&Uplink>, present: &[String]) -> Adapter {
    match recorded {
        None => Adapter::Unrecorded,
        Some(uplink) if present.contains(&uplink.address) => Adapter::Same,
        Some(_) => Adapter::Other,
    }
}

fn attribute(interface: &Path, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(interface.join(name)).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn present_addresses() -> Vec<String> {
    let interfaces = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
    let macs = interfaces.filter_map(|interface| attribute(&interface.path(), "address"));
    let ips = interfaces::networks().into_iter().map(|(_, network)| network.addr().to_string());
    macs.chain(ips).collect()
}

/// Records that the machine with this adapter is the node.
pub fn note_uplink() -> Result<()> {
    let Some(ip) = interfaces::default_address() else { return Ok(()) };
    let Some((name, _)) = interfaces::networks().into_iter().find(|(_, net)| net.addr() == ip)
    else {
        return Ok(());
    };
    let interface = Path::new("/sys/class/net").join(name);
    let is_random = attribute(&interface, "addr_assign_type").as_deref() == Some(RANDOM_MAC);
    let address = match attribute(&interface, "address") {
        Some(mac) if !is_random => mac,
        _ => ip.to_string(),
    };
    if recorded().is_some_and(|uplink| uplink.address == address) {
        return Ok(());
    }
    files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
    store::save(Path::new(UPLINK), FORMAT, &Uplink { address })
}

fn recorded() -> Option<Uplink> {
    store::load(Path::new(UPLINK), FORMAT).ok().flatten()
}

/// Fails if this machine has turned out to be a copy, which is then treated like any other clone.
pub async fn give_way_to_original(membership: &ClusterAccess) -> Result<()> {
    let noted = match compare(recorded().as_ref(), &present_addresses()) {
        Adapter::Same => Ok(()),
        Adapter::Unrecorded => note_uplink(),
        Adapter::Other => match name_claim::has_rival(membership).await {
            Ok(true) => {
                stop_as_copy().await?;
                return Identity::of(membership.identity.profile().clone()).map(drop);
            }
            Ok(false) => note_if_settled().await,
            Err(problem) => Err(problem),
        },
    };
    // The node is repaired all the same, and the next pass tries again.
    if let Err(problem) = noted {
        tracing::debug!("{}", problem.one_line());
    }
    Ok(())
}

async fn note_if_settled() -> Result<()> {
    if Unit::look_up(KUBELET_UNIT).await?.running_for() < SETTLED {
        return Ok(());
    }
    note_uplink()
}

/// No pass runs once the mark is written, so kubelet stops first. The mark in turn keeps the
/// overlay's service from starting again.
async fn stop_as_copy() -> Result<()> {
    tracing::warn!(
        "stopping kubelet and the pods, because this is a copy of a node that runs on another machine"
    );
    units::stop(KUBELET_UNIT).await?;
    if let Err(problem) = images::stop_pods(|_| true).await {
        tracing::warn!("{}", problem.one_line());
    }
    let mark = format!("{}\n", jiff::Timestamp::now());
    files::write(Path::new(paths::COPY_MARK), 0o600, mark.as_bytes())?;
    for unit in [OVERLAY_SOCKET_UNIT, OVERLAY_UNIT] {
        if Unit::look_up(unit).await?.is_running() {
            units::stop(unit).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mac_addresses_are_among_those_present() {
        let loopback = "00:00:00:00:00:00".to_owned();
        assert!(present_addresses().contains(&loopback));
    }

    #[test]
    fn only_a_machine_that_lacks_the_recorded_adapter_can_be_the_copy() {
        let uplink = Uplink { address: "02:00:00:00:00:01".into() };
        let original = ["02:00:00:00:00:09", "02:00:00:00:00:01"].map(String::from);
        let copy = ["02:00:00:00:00:09", "02:00:00:00:00:02"].map(String::from);
        assert_eq!(compare(Some(&uplink), &original), Adapter::Same);
        assert_eq!(compare(Some(&uplink), &copy), Adapter::Other);
        assert_eq!(compare(None, &copy), Adapter::Unrecorded);
    }
}
