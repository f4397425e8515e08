//! Which interfaces lead to networks of the machine's owner, and not to pods or guests.

use serde::{Deserialize, Serialize};

/// What containers, guests and pod networks are attached by.
const VIRTUAL_KINDS: [&str; 6] = ["veth", "netkit", "dummy", "vxlan", "geneve", "ipip"];
const BRIDGE: &str = "bridge";

#[derive(Debug, Clone, Default)]
pub struct Interface {
    pub name: String,
    /// The driver's name for it, such as `bond`. A physical one has none.
    pub kind: Option<String>,
    /// The name of the bridge or bond that it is a port of.
    pub controller: Option<String>,
    /// Of its IPv4 addresses.
    pub prefix_lengths: Vec<u8>,
    pub has_default_route: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LanInterface {
    pub name: String,
    pub is_bridge: bool,
}

impl Interface {
    fn is_virtual(&self) -> bool {
        self.kind.as_deref().is_some_and(|kind| VIRTUAL_KINDS.contains(&kind))
    }

    fn leads_to_lan(&self, all: &[Self]) -> bool {
        let is_uplink = |port: &Self| {
            port.controller.as_ref() == Some(&self.name)
                && !port.is_virtual()
                && port.kind.as_deref() != Some("tun")
        };
        match self.kind.as_deref() {
            _ if self.has_default_route => true,
            _ if self.controller.is_some() => false,
            None => true,
            Some(BRIDGE) => all.iter().any(is_uplink),
            // A CNI gives these no address, or one without a network.
            _ if self.is_virtual() => self.prefix_lengths.iter().any(|&length| length < 32),
            Some(_) => !self.prefix_lengths.is_empty(),
        }
    }
}

/// In order. A name that would not stay plain text in a rule is left out.
pub fn interfaces(all: &[Interface]) -> Vec<LanInterface> {
    let is_plain = |name: &str| {
        !name.starts_with('-')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte))
    };
    let is_ours = |name: &str| name == "lo" || name.starts_with("graft");
    let mut found = Vec::new();
    for interface in all {
        if is_plain(&interface.name) && !is_ours(&interface.name) && interface.leads_to_lan(all) {
            let is_bridge = interface.kind.as_deref() == Some(BRIDGE);
            found.push(LanInterface { name: interface.name.clone(), is_bridge });
        }
    }
    found.sort();
    found
}
