//! What the service's tasks share, and its copy on disk. They all run on one thread.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::store;
use model::firewall::FirewallSettings;
use model::paths::FIREWALL_DIR;
use model::{Problem, Result};
use netpol::nftables::HostServices;
use netpol::rules::{Rules, Update};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use crate::control::HubLink;
use crate::leases::Leases;

const FORMAT: u32 = 1;
const RULES: &str = "rules.json";
const LEASES: &str = "leases.json";
const UNVERIFIED: &str = "unverified.json";
/// Groups change with every pod of the cluster, and a node's disk may be flash.
const GROUPS_SAVE_DELAY: Duration = Duration::from_secs(10);

/// Connections that may have begun while the rules were gone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unverified {
    pub callers: BTreeSet<SocketAddrV4>,
}

pub struct FirewallState {
    pub settings: FirewallSettings,
    pub host_services: watch::Sender<HostServices>,
    pub listener_failure: RefCell<Option<Problem>>,
    pub rules: watch::Sender<Rules>,
    /// A hub has sent them, now or before the start.
    pub has_rules: Cell<bool>,
    awaits_first_rules: Cell<bool>,
    pub leases: watch::Sender<Leases>,
    pub hub: watch::Sender<HubLink>,
    /// The interface indexes of the bridge's ports that belong to no known pod.
    pub unknown_ports: watch::Sender<Vec<u32>>,
    pub unidentified_pods: RefCell<Vec<Ipv4Addr>>,
    pub unverified: watch::Sender<Unverified>,
    save_is_due: Notify,
}

fn path(name: &str) -> PathBuf {
    Path::new(FIREWALL_DIR).join(name)
}

/// A full disk must not keep rules out of the kernel.
fn save(name: &str, value: &impl Serialize) -> bool {
    let saved = store::overwrite(&path(name), FORMAT, value);
    saved.inspect_err(|problem| tracing::warn!("{}", problem.one_line())).is_ok()
}

pub fn saved_rules() -> Result<Option<Rules>> {
    store::load(&path(RULES), FORMAT)
}

impl FirewallState {
    pub fn load(settings: FirewallSettings) -> Self {
        let saved = saved_rules();
        let has_rules = matches!(&saved, Ok(Some(rules)) if !rules.fail_open);
        let awaits_first_rules = settings.pod_cidr.is_some() && matches!(saved, Ok(None));
        let rules = match saved {
            Ok(Some(rules)) => rules,
            Ok(None) => Rules { are_unknown: awaits_first_rules, ..Rules::default() },
            Err(problem) => {
                let Problem { what, cause, .. } = problem;
                tracing::warn!("every pod is closed until a hub answers: {what}: {cause}");
                Rules { are_unknown: true, ..Rules::default() }
            }
        };
        // The container runtime's own records bring back those of the running pods.
        let leases = store::load(&path(LEASES), FORMAT).ok().flatten().unwrap_or_default();
        let unverified = store::load(&path(UNVERIFIED), FORMAT).ok().flatten().unwrap_or_default();
        Self {
            rules: watch::Sender::new(Rules { default_deny: settings.default_deny, ..rules }),
            settings,
            host_services: watch::Sender::default(),
            listener_failure: RefCell::default(),
            has_rules: Cell::new(has_rules),
            awaits_first_rules: Cell::new(awaits_first_rules),
            leases: watch::Sender::new(leases),
            hub: watch::Sender::default(),
            unknown_ports: watch::Sender::default(),
            unidentified_pods: RefCell::default(),
            unverified: watch::Sender::new(unverified),
            save_is_due: Notify::new(),
        }
    }

    /// `change` says whether it has changed anything.
    pub fn change_leases(&self, change: impl FnOnce(&mut Leases) -> bool) {
        let before = self.leases.borrow().clone();
        if self.leases.send_if_modified(change) && !self.leases.borrow().saves_like(&before) {
            save(LEASES, &*self.leases.borrow());
        }
    }

    pub fn set_unverified(&self, unverified: Unverified) {
        if *self.unverified.borrow() != unverified {
            save(UNVERIFIED, &unverified);
            self.unverified.send_replace(unverified);
        }
    }

    /// Opens the pods of a node that has never had rules, where closing them would only be an outage:
    /// release 0.1 has started them, or no hub is going to send any.
    pub fn fail_open_until_first_rules(&self) {
        if self.awaits_first_rules.replace(false) {
            self.rules.send_modify(|rules| {
                rules.are_unknown = false;
                rules.fail_open = true;
            });
            save(RULES, &*self.rules.borrow());
        }
    }

    pub fn replace_rules(&self, snapshot: Update) {
        self.awaits_first_rules.set(false);
        let mut rules = Rules { default_deny: self.settings.default_deny, ..Rules::default() };
        rules.apply(snapshot);
        if !self.has_rules.replace(true) || *self.rules.borrow() != rules {
            self.rules.send_replace(rules);
            self.save_rules();
        }
    }

    /// A policy is on disk before it is in force, so that no power cut takes it back.
    pub fn update_rules(&self, update: Update) {
        let can_wait = update.changes_only_groups();
        self.rules.send_modify(|rules| rules.apply(update));
        if can_wait {
            self.save_is_due.notify_one();
        } else {
            self.save_rules();
        }
    }

    pub fn save_rules(&self) {
        if self.has_rules.get() && !save(RULES, &*self.rules.borrow()) {
            // The older rules may allow more. An empty file needs no room, and reads as lost rules.
            let _ = std::fs::write(path(RULES), "");
            self.save_is_due.notify_one();
        }
    }

    pub async fn save_what_is_due(&self) -> ! {
        loop {
            self.save_is_due.notified().await;
            sleep(GROUPS_SAVE_DELAY).await;
            self.save_rules();
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Rules>("1/firewall-rules.json");
        test_support::formats::assert_kept::<super::Rules>("1/firewall-rules-fail-open.json");
        test_support::formats::assert_kept::<super::Unverified>("1/firewall-unverified.json");
    }
}
