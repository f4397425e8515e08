//! firewalld's direct rules and the entries of its ipsets. fail2ban keeps its bans there, unsaved, and a
//! reload would lift them.

use std::collections::{BTreeMap, BTreeSet};

use crate::process::Command;

/// Each may refer to those before it.
const DIRECT_KINDS: [&str; 3] = ["chain", "rule", "passthrough"];

/// What is in force outside the zones. What firewalld does not list is left out.
pub struct OutsideZones {
    entries_by_ipset: BTreeMap<String, BTreeSet<String>>,
    /// The kind and the line of each, in the order in which they are added.
    direct: Vec<(&'static str, String)>,
}

async fn answer(options: &[&str]) -> Option<String> {
    Command::new("firewall-cmd", options).answer().await
}

impl OutsideZones {
    pub async fn read() -> Self {
        let mut entries_by_ipset = BTreeMap::new();
        for name in answer(&["--get-ipsets"]).await.unwrap_or_default().split_whitespace() {
            if let Some(entries) = answer(&[&format!("--ipset={name}"), "--get-entries"]).await {
                let entries = entries.split_whitespace().map(str::to_owned);
                entries_by_ipset.insert(name.to_owned(), entries.collect());
            }
        }
        let mut direct = Vec::new();
        for kind in DIRECT_KINDS {
            let listing = answer(&["--direct", &format!("--get-all-{kind}s")]).await;
            let lines =
                listing.iter().flat_map(|text| text.lines()).filter(|line| !line.is_empty());
            direct.extend(lines.map(|line| (kind, line.to_owned())));
        }
        Self { entries_by_ipset, direct }
    }

    /// Undoes what has changed since this was read. It warns of each part that it cannot.
    pub async fn restore(&self) {
        let now = Self::read().await;
        let mut commands = Vec::new();
        for (name, wanted) in &self.entries_by_ipset {
            let none = BTreeSet::new();
            let present = now.entries_by_ipset.get(name).unwrap_or(&none);
            for (verb, entries) in [("remove", present - wanted), ("add", wanted - present)] {
                if !entries.is_empty() {
                    let options = [
                        format!("--ipset={name}"),
                        format!("--{verb}-entries-from-file=/dev/stdin"),
                    ];
                    let command = Command::new("firewall-cmd", options)
                        .input(Vec::from_iter(entries).join("\n"));
                    commands.push((format!("ipset {name}"), command));
                }
            }
        }
        let gained = now.direct.iter().rev().filter(|each| !self.direct.contains(each));
        let lost = self.direct.iter().filter(|each| !now.direct.contains(each));
        for (verb, (kind, line)) in
            gained.map(|each| ("remove", each)).chain(lost.map(|each| ("add", each)))
        {
            let mut options = vec!["--direct".to_owned(), format!("--{verb}-{kind}")];
            options.extend(shlex::split(line).unwrap_or_default());
            commands.push((format!("direct {kind} {line}"), Command::new("firewall-cmd", options)));
        }
        for (subject, command) in commands {
            let what = format!("a reload has changed firewalld's {subject}");
            if let Err(problem) = command.run(what, "Set it again by hand.").await {
                tracing::warn!("{}", problem.one_line());
            }
        }
    }
}
