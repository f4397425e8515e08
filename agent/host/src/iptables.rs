//! The parts of iptables that a node changes. Other people's chains and rules are never touched.

use std::io::Write;
use std::path::Path;

use model::Result;

use crate::process::Command;
use artifacts::files::Explain;

const FIX: &str = "Check that iptables works on this kernel.";

/// The rules of one chain, as `iptables -S` prints them.
pub(crate) async fn rules(table: &str, chain: &str) -> Option<String> {
    Command::new("iptables", ["-w", "-t", table, "-S", chain]).answer().await
}

pub async fn forward_policy() -> Option<String> {
    let rules = rules("filter", "FORWARD").await?;
    rules.lines().find_map(|line| line.strip_prefix("-P FORWARD ")).map(str::to_owned)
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

/// Deletes the chains whose names start with `prefix`, and the jumps to them.
pub async fn remove_chains(prefix: &str) -> Result<()> {
    for family in ["iptables", "ip6tables"] {
        let saved = Command::new(&format!("{family}-save"), [""; 0]).answer().await;
        let script = removal_script(&saved.unwrap_or_default(), prefix);
        if !script.is_empty() {
            apply(family, &script, &format!("cannot remove the {prefix} chains")).await?;
        }
    }
    Ok(())
}

/// kube-proxy's rules in either of its modes, and kubelet's.
pub async fn remove_kubernetes_rules() -> Result<()> {
    for family in ["ip", "ip6"] {
        Command::new("nft", ["delete", "table", family, "kube-proxy"]).answer().await;
    }
    remove_chains("KUBE-").await
}

/// `saved` is the output of `iptables-save`.
fn removal_script(saved: &str, prefix: &str) -> String {
    saved.split("\nCOMMIT\n").filter_map(|table| table_removal_script(table, prefix)).collect()
}

fn table_removal_script(table: &str, prefix: &str) -> Option<String> {
    let header = table.lines().find(|line| line.starts_with('*'))?;
    let declared = table.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains: Vec<&str> = declared.filter(|chain| chain.starts_with(prefix)).collect();
    if chains.is_empty() {
        return None;
    }
    let jumps = table.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| {
        let last_words: Vec<&str> = rule.rsplit(' ').take(2).collect();
        !rule.starts_with(prefix)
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
            super::removal_script(saved, "KUBE-"),
            "*filter\n:KUBE-A - [0:0]\n-D INPUT -p tcp -j KUBE-A\n-X KUBE-A\nCOMMIT\n"
        );
    }
}
