//! The network adapter that the node has joined with, which a copy of its disk does not have.

use std::path::Path;

use artifacts::{files, store};
use host::interfaces;
use model::{Result, paths};
use serde::{Deserialize, Serialize};

const UPLINK: &str = "/var/lib/nodegraft/identity/uplink.json";
const FORMAT: u32 = 1;

/// The interface that had the default route when the machine last claimed its name.
#[derive(Serialize, Deserialize)]
struct Uplink {
    /// Its MAC address. Where it has none that outlasts a boot, its IP address.
    address: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Adapter {
    /// The node was joined by an earlier release, or with no default route.
    Unrecorded,
    Same,
    Other,
}

pub fn adapter() -> Result<Adapter> {
    Ok(compare(recorded().as_ref(), &present_addresses()?))
}

fn compare(recorded: Option<&Uplink>, present: &[String]) -> Adapter {
    match recorded {
        None => Adapter::Unrecorded,
        Some(uplink) if present.contains(&uplink.address) => Adapter::Same,
        Some(_) => Adapter::Other,
    }
}

fn present_addresses() -> Result<Vec<String>> {
    let ips = interfaces::networks()?.into_iter().map(|(_, network)| network.addr().to_string());
    Ok(interfaces::mac_addresses().into_iter().chain(ips).collect())
}

/// Records that the machine with this adapter is the node.
pub fn record() -> Result<()> {
    let Some((name, ip)) = interfaces::default_interface()? else { return Ok(()) };
    let address = interfaces::lasting_mac_address(&name).unwrap_or_else(|| ip.to_string());
    if recorded().is_some_and(|uplink| uplink.address == address) {
        return Ok(());
    }
    files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
    store::save(Path::new(UPLINK), FORMAT, &Uplink { address })
}

fn recorded() -> Option<Uplink> {
    store::load(Path::new(UPLINK), FORMAT).ok().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mac_addresses_are_among_those_present() {
        let loopback = "00:00:00:00:00:00".to_owned();
        assert!(present_addresses().unwrap().contains(&loopback));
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

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<Uplink>("2/uplink.json");
    }
}
