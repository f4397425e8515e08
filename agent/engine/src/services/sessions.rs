//! Keeps new settings from locking out somebody who is logged in through the overlay.

use model::Result;
use model::components::Inputs;

pub fn check_none_is_locked_out(inputs: &Inputs) -> Result<()> {
    let (Some(before), Some(after), Some(overlay)) =
        (firewall::settings::saved().ok(), inputs.firewall_settings(), &inputs.overlay)
    else {
        return Ok(());
    };
    if before.allow == after.allow && before.node_groups == after.node_groups {
        return Ok(());
    }
    let sessions = host::sshd::sessions(|server, client| {
        server == overlay.tunnel.address
            || before.overlay_cidrs.iter().any(|cidr| cidr.contains(&client))
    })?;
    after.check_keeps_sessions(&before, &firewall::settings::saved_groups(), &sessions)
}
