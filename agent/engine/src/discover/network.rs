//! What the ledger and the owner's firewalls add to the facts about the machine's network.

use std::path::Path;

use host::firewall::owners_tables;
use model::components::{Inputs, kubelet};
use model::facts::{BRIDGE_FILTER, Facts};
use model::firewall::Inherited;
use model::ledger::{Ledger, Prior};
use model::resource::{Id, Kind};
use model::{Result, paths, preflight};

use crate::state::saved_config;

pub fn with_ownership(mut facts: Facts, ledger: &Ledger) -> Facts {
    let entry = |kind, name| ledger.entries.get(&Id::new(kind, name));
    let was_off = Prior::Sysctl { value: "0".into() };
    if entry(Kind::Sysctl, paths::IP_FORWARD).is_some_and(|entry| entry.prior == was_off) {
        facts.network.owner_forwards = host::kernel::owner_sets(paths::IP_FORWARD, "1");
    }
    facts.network.bridge_filter_is_ours |= entry(Kind::Module, BRIDGE_FILTER).is_some();
    if let Some(last) = &ledger.last_known_good {
        facts.network.earlier_bridges.clone_from(&last.earlier_bridges);
    }
    facts
}

/// Release 0.1 has left sshd open to the overlay, and has passed over all of a class's fields.
pub fn inherited(ledger: &Ledger) -> Inherited {
    let Some(last) = &ledger.last_known_good else { return Inherited::default() };
    last.inherited.clone().unwrap_or_else(|| {
        let fields = saved_config::last_known_good(ledger).map(|config| config.class_fields);
        let sessions = host::sshd::overlay_sessions().unwrap_or_default();
        Inherited {
            ssh_clients: sessions.iter().map(|session| session.client).collect(),
            ssh_ports: host::sshd::ports(),
            ignored_fields: fields.unwrap_or_default().0.into_keys().collect(),
        }
    })
}

/// As far as that can be told before a hub has answered.
pub fn check_class(inputs: &Inputs) -> Result<()> {
    let fields = inputs.class_fields();
    fields.check_honoured(inputs.node_network())?;
    let (Some(config), true) = (&inputs.config, inputs.first_join) else { return Ok(()) };
    let directories = [
        kubelet::root_directory(Some(config)).to_string_lossy().into_owned(),
        preflight::containerd_root(&inputs.facts, config),
    ];
    fields.check_disk_size(&directories, |directory| {
        host::detect::file_system_size(Path::new(directory))
    })
}

/// Refuses a first join under a firewall that would leave the node Ready and its pods cut off.
pub async fn check_firewalls(inputs: &Inputs) -> Result<()> {
    let Some(traffic) = inputs.traffic() else { return Ok(()) };
    match traffic.obstacles(&owners_tables().await).into_iter().next() {
        Some(obstacle) => Err(obstacle.problem),
        None => Ok(()),
    }
}
