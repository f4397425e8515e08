//! Keeps new settings from locking out somebody who is logged in through the overlay.

use model::Result;
use model::components::Inputs;

pub fn check_none_is_locked_out(inputs: &Inputs) -> Result<()> {
    let (Ok(before), Some(after)) = (firewall::settings::saved(), inputs.firewall_settings())
    else {
        return Ok(());
    };
    if before.allow == after.allow && before.node_groups == after.node_groups {
        return Ok(());
    }
    let sessions = host::sshd::overlay_sessions()?;
    after.check_keeps_sessions(&before, &firewall::settings::saved_groups(), &sessions)
}
