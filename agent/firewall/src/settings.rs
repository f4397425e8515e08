//! The service's input, as others read it too.

use std::path::Path;

use artifacts::store;
use model::firewall::FirewallSettings;
use model::firewall::allow::SecurityGroup;
use model::{Problem, Result, paths};
use overlay::enrolment::{self, Enrolment};

pub fn saved() -> Result<FirewallSettings> {
    let saved = store::load(Path::new(FirewallSettings::PATH), FirewallSettings::FORMAT)?;
    saved.ok_or_else(|| {
        let cause = format!("{} is missing", FirewallSettings::PATH);
        Problem::new("the firewall has no settings", cause, "Run `nodegraft repair`.")
    })
}

/// As a hub has last sent them.
pub fn saved_groups() -> Vec<SecurityGroup> {
    crate::state::saved_rules().ok().flatten().unwrap_or_default().security_groups
}

/// `None` before the node has enrolled.
pub fn enrolment() -> Result<Option<Enrolment>> {
    let saved = store::load(Path::new(paths::OVERLAY_ENROLMENT), enrolment::FORMAT)?;
    if saved.is_some() {
        // A clone must not speak for its original's pods.
        identity::Identity::saved()?;
    }
    Ok(saved)
}
