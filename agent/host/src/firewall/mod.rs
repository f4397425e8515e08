//! ufw and firewalld.

mod ports;
mod zone;

use model::facts::Firewall;
use tokio::sync::Mutex;

pub use self::ports::{OpenPorts, close, displaced, open};
pub use self::zone::{Trusted, distrust, trust};
use crate::process::{self, Command};

/// ufw's commands read, change and write one file of rules.
static LOCK: Mutex<()> = Mutex::const_new(());

pub async fn running() -> Option<Firewall> {
    let prints = async |tool, argument, expected| {
        process::find(tool).is_some()
            && Command::new(tool, [argument])
                .answer()
                .await
                .is_some_and(|text| text.starts_with(expected))
    };
    if prints("firewall-cmd", "--state", "running").await {
        return Some(Firewall::Firewalld);
    }
    // Every Ubuntu has ufw, and most have it switched off.
    let settings = std::fs::read_to_string("/etc/ufw/ufw.conf").unwrap_or_default();
    let off = settings.lines().any(|line| line.trim() == "ENABLED=no");
    if !off && prints("ufw", "status", "Status: active").await { Some(Firewall::Ufw) } else { None }
}

/// firewalld's two sets of rules. The ledger stores these names.
const SCOPES: [&str; 2] = ["running", "saved"];

/// firewalld keeps running and saved rules apart. Both are set, since a reload would drop the rules
/// that others have added at run time.
fn firewalld_commands(options: &[&str]) -> [Command; 2] {
    let saved = ["--permanent"].iter().chain(options);
    [Command::new("firewall-cmd", options), Command::new("firewall-cmd", saved)]
}

/// Each with its scope. firewalld may have been stopped or removed since the rule was added.
async fn firewalld_undoing(options: &[&str]) -> Vec<(&'static str, Command)> {
    match running().await {
        Some(Firewall::Firewalld) => SCOPES.into_iter().zip(firewalld_commands(options)).collect(),
        _ if process::find("firewall-offline-cmd").is_some() => {
            vec![(SCOPES[1], Command::new("firewall-offline-cmd", options))]
        }
        _ => Vec::new(),
    }
}
