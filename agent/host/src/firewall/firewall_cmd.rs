//! Runs `firewall-cmd`, firewalld's client.

use crate::process::Command;

pub fn command(options: &[&str]) -> Command {
    Command::new("firewall-cmd", options)
}

/// One setting that cannot be put back does not hold up the others.
pub async fn undo_reload(undo: Command, setting: &str) {
    let what = format!("a reload has changed {setting}");
    if let Err(problem) = undo.run(what, "Set it again by hand.").await {
        tracing::warn!("{}", problem.one_line());
    }
}
