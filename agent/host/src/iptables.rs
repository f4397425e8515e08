//! The parts of iptables that a node changes. Other people's chains and rules are never touched.

use std::io::Write;
use std::path::Path;

use artifacts::files::Explain;
use futures::future::join_all;
use model::Result;
use model::firewall::chains;
use model::firewall::filter::Table;

use crate::process::{self, Command};

const FIX: &str = "Check that iptables works on this kernel.";

/// The rules of one chain, as `iptables -S` prints them.
pub(crate) async fn rules(table: &str, chain: &str) -> Option<String> {
    Command::new("iptables", ["-w", "-t", table, "-S", chain]).answer().await
}

/// `None` without iptables. A table that also has chains made with `nft` cannot be listed whole.
pub(crate) async fn filter_table() -> Option<Table> {
    process::find("iptables")?;
    let listing = match Command::new("iptables", ["-w", "-S"]).answer().await {
        Some(whole) if whole.contains("-P INPUT") => whole,
        _ => {
            let each = ["INPUT", "FORWARD"]
                .into_iter()
                .chain(chains::NAMES)
                .map(|chain| rules("filter", chain));
            join_all(each).await.into_iter().flatten().collect::<Vec<_>>().join("\n")
        }
    };
    Some(model::firewall::iptables::parse(&listing))
}

pub(crate) async fn drops_forwarding_by_default() -> bool {
    rules("filter", "FORWARD").await.is_some_and(|listing| listing.contains("-P FORWARD DROP"))
}

pub async fn set_forward_policy(policy: &str) -> Result<()> {
    let command = Command::new("iptables", ["-w", "-P", "FORWARD", policy]);
    command.run("cannot set the FORWARD policy", FIX).await
}

/// Applies a script for `iptables-restore` in one step, and flushes only the chains that it declares.
pub(crate) async fn apply(family: &str, script: &str, what: &str) -> Result<()> {
    let run = Path::new("/run");
    let mut file = tempfile::NamedTempFile::new_in(run).or_explain("write in", run)?;
    file.write_all(script.as_bytes()).or_explain("write in", run)?;
    let arguments = ["-w", "--noflush", &file.path().to_string_lossy()];
    Command::new(&format!("{family}-restore"), arguments).run(what, FIX).await
}

/// Deletes the chains that are `chosen` by their names, and the jumps to them.
pub async fn remove_chains(chosen: fn(&str) -> bool) -> Result<()> {
    for family in ["iptables", "ip6tables"] {
        let saved = Command::new(&format!("{family}-save"), [""; 0]).answer().await;
        let script = removal_script(&saved.unwrap_or_default(), chosen);
        if !script.is_empty() {
            apply(family, &script, "cannot remove the node's iptables chains").await?;
        }
    }
    Ok(())
}

/// kube-proxy's rules in either of its modes, and kubelet's.
pub async fn remove_kubernetes_rules() -> Result<()> {
    for family in ["ip", "ip6"] {
        Command::new("nft", ["delete", "table", family, "kube-proxy"]).answer().await;
    }
    remove_chains(|name| name.starts_with("KUBE-")).await
}

/// `saved` is the output of `iptables-save`.
fn removal_script(saved: &str, chosen: fn(&str) -> bool) -> String {
    saved.split("\nCOMMIT\n").filter_map(|table| table_removal_script(table, chosen)).collect()
}

fn table_removal_script(table: &str, chosen: fn(&str) -> bool) -> Option<String> {
    let header = table.lines().find(|line| line.starts_with('*'))?;
    let declared = table.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains: Vec<&str> = declared.filter(|chain| chosen(chain)).collect();
    if chains.is_empty() {
        return None;
    }
    let jumps = table.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| {
        let last_words: Vec<&str> = rule.rsplit(' ').take(2).collect();
        !rule.split(' ').next().is_some_and(chosen)
            && matches!(last_words[..], [target, "-j" | "-g"] if chains.contains(&target))
    });
    let mut script = format!("{header}\n");
    script.extend(chains.iter().map(|chain| format!(":{chain} - [0:0]\n")));
    script.extend(jumps.map(|rule| format!("-D {rule}\n")));
    script.extend(chains.iter().map(|chain| format!("-X {chain}\n")));
    Some(script + "COMMIT\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_named_chains_and_the_jumps_to_them_go() {
        let saved = "*filter\n:INPUT DROP [0:0]\n:KUBE-A - [0:0]\n:MINE - [0:0]\n-A INPUT -j MINE\n\
            -A INPUT -m comment --comment \"x -j KUBE-A\" -j ACCEPT\n-A INPUT -p tcp -j KUBE-A\n\
            -A KUBE-A -j DROP\nCOMMIT\n*nat\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n";
        assert_eq!(
            super::removal_script(saved, |name| name.starts_with("KUBE-")),
            "*filter\n:KUBE-A - [0:0]\n-D INPUT -p tcp -j KUBE-A\n-X KUBE-A\nCOMMIT\n"
        );
    }
}
