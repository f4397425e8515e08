//! Changes to nftables tables of our own. Other people's are never touched.

use model::Result;

use crate::process::{self, Command};

/// The kernel takes all of the script in one step, or none of it.
pub async fn apply(script: String) -> Result<()> {
    let fix = "Check that nft is version 0.9.3 or later, and that the kernel has nftables for IPv4 and for bridges.";
    Command::new("nft", ["-f", "-"]).input(script).run("cannot set the firewall's rules", fix).await
}

pub async fn remove_tables(name: &str) -> Result<()> {
    if process::find("nft").is_none() {
        return Ok(());
    }
    for family in ["ip", "bridge"] {
        let list = Command::new("nft", ["list", "tables", family]).answer().await;
        if list
            .is_some_and(|list| list.lines().any(|line| line == format!("table {family} {name}")))
        {
            apply(format!("delete table {family} {name}\n")).await?;
        }
    }
    Ok(())
}
