//! Lets a hub's machine forward into and out of the overlay, and makes it no router for anything else.
//!
//! `net.ipv4.ip_forward` stays the owner's. While it is off, each interface's own switch is on, and
//! routing rules discard what comes in there for neither the machine nor the overlay.

use std::collections::BTreeSet;

use ipnet::{IpNet, Ipv4Net};
use model::Result;
use model::paths::{HUB_INTERFACE, IP_FORWARD};

use crate::netlink::route::MAIN_TABLE;
use crate::netlink::rule::{self, BLACKHOLE, Rule};
use crate::{interfaces, kernel};

const LOCAL_TABLE: u32 = 255;
/// The kernel's own rule for local addresses comes first, unless it has been moved, as for VRFs.
const TO_MACHINE: u32 = 4161;
const TO_OVERLAY: u32 = 4162;
const TO_ELSEWHERE: u32 = 4163;

#[derive(Debug)]
pub struct HubForwarding {
    /// The overlay's.
    cidrs: Vec<Ipv4Net>,
    /// Those whose switch is our doing. The rules say so too, but a network manager may delete them.
    opened: BTreeSet<String>,
}

fn rules_for(interface: &str, cidrs: &[Ipv4Net]) -> Vec<Rule> {
    let input_interface = Some(interface.to_owned());
    let any = Rule { input_interface, ..Rule::default() };
    let to_overlay = |&cidr| Rule {
        priority: TO_OVERLAY,
        table: MAIN_TABLE,
        destination: Some(cidr),
        ..any.clone()
    };
    let mut rules = vec![Rule { priority: TO_MACHINE, table: LOCAL_TABLE, ..any.clone() }];
    rules.extend(cidrs.iter().map(to_overlay));
    rules.push(Rule { priority: TO_ELSEWHERE, table: BLACKHOLE, ..any });
    rules
}

/// The last to apply comes first, so that deleting them in order never cuts the machine off.
fn present_rules() -> Result<Vec<Rule>> {
    let ours = [(TO_MACHINE, LOCAL_TABLE), (TO_OVERLAY, MAIN_TABLE), (TO_ELSEWHERE, BLACKHOLE)];
    let is_ours =
        |rule: &Rule| rule.input_interface.is_some() && ours.contains(&(rule.priority, rule.table));
    Ok(rule::list()?.into_iter().rev().filter(is_ours).collect())
}

fn owner_forwards() -> bool {
    kernel::sysctl(IP_FORWARD).as_deref() == Some("1")
}

impl HubForwarding {
    /// Takes over what a hub that was killed has left.
    pub fn new(cidrs: Vec<Ipv4Net>) -> Result<Self> {
        let opened = present_rules()?.into_iter().filter_map(|rule| rule.input_interface);
        Ok(Self { cidrs, opened: opened.chain([HUB_INTERFACE.into()]).collect() })
    }

    /// After a failure, the next [`Self::apply`] goes back to the earlier ones.
    pub fn set_cidrs(&mut self, cidrs: &[Ipv4Net]) -> Result<()> {
        let before = std::mem::replace(&mut self.cidrs, cidrs.to_vec());
        self.apply().inspect_err(|_| self.cidrs = before)
    }

    /// Call it again and again, since interfaces come, and other software may switch forwarding on.
    pub fn apply(&mut self) -> Result<()> {
        if owner_forwards() {
            return self.remove();
        }
        self.opened.insert(HUB_INTERFACE.into());
        self.opened.retain(|name| interfaces::exists(name));
        for (name, network) in interfaces::networks()? {
            if matches!(network, IpNet::V4(_)) && name != "lo" && !kernel::forwards_from(&name) {
                self.opened.insert(name);
            }
        }
        let lans = self.opened.iter().filter(|name| *name != HUB_INTERFACE);
        let wanted = Vec::from_iter(lans.flat_map(|name| rules_for(name, &self.cidrs)));
        let present = present_rules()?;
        wanted.iter().filter(|rule| !present.contains(rule)).try_for_each(rule::add)?;
        present.iter().filter(|rule| !wanted.contains(rule)).try_for_each(rule::delete)?;

        let mut closed = self.opened.iter().filter(|name| !kernel::forwards_from(name));
        closed.try_for_each(|name| kernel::set_forwarding_from(name, true))
    }

    pub fn remove(&mut self) -> Result<()> {
        if !owner_forwards() {
            let mut existing = self.opened.iter().filter(|name| interfaces::exists(name));
            existing.try_for_each(|name| kernel::set_forwarding_from(name, false))?;
        }
        self.opened.clear();
        present_rules()?.iter().try_for_each(rule::delete)
    }
}
