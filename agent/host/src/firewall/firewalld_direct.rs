//! firewalld's direct rules and the entries of its ipsets. fail2ban keeps its bans there, unsaved, and a
//! reload would lift them.

use std::collections::{BTreeMap, BTreeSet};

use super::firewall_cmd::{command, undo_reload};

/// Each may refer to those before it.
const DIRECT_KINDS: [&str; 3] = ["chain", "rule", "passthrough"];

/// What is in force outside the zones. What firewalld does not list is left out.
pub struct DirectRulesAndIpsets {
    entries_by_ipset: BTreeMap<String, BTreeSet<String>>,
    /// The kind and the line of each, in the order in which they are added.
    direct: Vec<(&'static str, String)>,
}

impl DirectRulesAndIpsets {
    pub async fn read() -> Self {
        let mut entries_by_ipset = BTreeMap::new();
        for name in command(&["--get-ipsets"]).answer().await.unwrap_or_default().split_whitespace()
        {
            if let Some(entries) =
                command(&[&format!("--ipset={name}"), "--get-entries"]).answer().await
            {
                let entries = entries.split_whitespace().map(str::to_owned);
                entries_by_ipset.insert(name.to_owned(), entries.collect());
            }
        }
        let mut direct = Vec::new();
        for kind in DIRECT_KINDS {
            let listing = command(&["--direct", &format!("--get-all-{kind}s")]).answer().await;
            let lines =
                listing.iter().flat_map(|text| text.lines()).filter(|line| !line.is_empty());
            direct.extend(lines.map(|line| (kind, line.to_owned())));
        }
        Self { entries_by_ipset, direct }
    }

    /// Undoes what has changed since this was read. It warns of each part that it cannot.
    pub async fn restore(&self) {
        let now = Self::read().await;
        for (name, wanted) in &self.entries_by_ipset {
            let none = BTreeSet::new();
            let present = now.entries_by_ipset.get(name).unwrap_or(&none);
            for (verb, entries) in [("remove", present - wanted), ("add", wanted - present)] {
                if !entries.is_empty() {
                    let from_input = format!("--{verb}-entries-from-file=/dev/stdin");
                    let undo = command(&[&format!("--ipset={name}"), &from_input]);
                    let undo = undo.input(Vec::from_iter(entries).join("\n"));
                    undo_reload(undo, &format!("firewalld's ipset {name}")).await;
                }
            }
        }
        for (kind, line) in now.direct.iter().rev().filter(|each| !self.direct.contains(each)) {
            change_direct("remove", kind, line).await;
        }
        for (kind, line) in self.direct.iter().filter(|each| !now.direct.contains(each)) {
            change_direct("add", kind, line).await;
        }
    }
}

async fn change_direct(verb: &str, kind: &str, line: &str) {
    let action = format!("--{verb}-{kind}");
    let words = shlex::split(line).unwrap_or_default();
    let mut options = vec!["--direct", &action];
    options.extend(words.iter().map(String::as_str));
    undo_reload(command(&options), &format!("firewalld's direct {kind} {line}")).await;
}
