//! Opens ports, and closes them again without taking the owner's rules along. firewalld merges a
//! port into a range that holds it, and ufw replaces a rule that differs only in its action.

use model::Result;
use model::facts::Firewall;

use super::{LOCK, SCOPES, firewalld_commands, firewalld_undoing};
use crate::process::{self, Command};

fn ufw_rule(ports: &str) -> String {
    ports.replace('-', ":")
}

fn range(ports: &str) -> Option<(u16, u16, &str)> {
    let (numbers, protocol) = ports.split_once('/')?;
    let (first, last) = numbers.split_once(['-', ':']).unwrap_or((numbers, numbers));
    Some((first.parse().ok()?, last.parse().ok()?, protocol))
}

fn listings(firewall: Firewall) -> Vec<Command> {
    match firewall {
        Firewall::Ufw => vec![Command::new("ufw", ["show", "added"])],
        Firewall::Firewalld => firewalld_commands(&["--list-ports"]).into(),
    }
}

/// The ports that a firewall lets in, written like `53/udp` or `30000-32767/tcp`.
#[derive(Default)]
pub struct OpenPorts(Vec<Vec<String>>);

impl OpenPorts {
    /// Both tools are slow to start, so they are asked once for everything.
    pub async fn of(firewall: Firewall) -> Self {
        let open = async |listing: Command| {
            let text = listing.answer().await.unwrap_or_default();
            match firewall {
                Firewall::Ufw => (text.lines())
                    .filter_map(|line| line.strip_prefix("ufw allow ")?.split(' ').next())
                    .map(str::to_owned)
                    .collect(),
                Firewall::Firewalld => text.split_whitespace().map(str::to_owned).collect(),
            }
        };
        Self(futures::future::join_all(listings(firewall).into_iter().map(open)).await)
    }

    pub fn include(&self, ports: &str) -> bool {
        let covers = |open: &String| {
            range(open).zip(range(ports)).is_some_and(|(open, wanted)| {
                open.0 <= wanted.0 && wanted.1 <= open.1 && open.2 == wanted.2
            })
        };
        !self.0.is_empty() && self.0.iter().all(|list| list.iter().any(covers))
    }
}

/// The owner's rules that opening `ports` would replace or absorb, a line each, for [`close`].
pub async fn displaced(firewall: Firewall, ports: &str) -> Result<Vec<String>> {
    let _lock = LOCK.lock().await;
    let mut rules = Vec::new();
    for (listing, scope) in listings(firewall).into_iter().zip(SCOPES) {
        let what = format!("cannot list the rules of {}", firewall.name());
        let text = listing.read(what, "Check that it runs, then run the command again.").await?;
        match firewall {
            Firewall::Ufw => rules.extend(same_in_ufw(&text, ports)),
            Firewall::Firewalld => {
                rules.extend(overlapping(&text, ports).map(|theirs| format!("{scope} {theirs}")))
            }
        }
    }
    Ok(rules)
}

fn overlapping<'a>(listing: &'a str, ports: &'a str) -> impl Iterator<Item = &'a str> {
    listing.split_whitespace().filter(|theirs| {
        range(theirs).zip(range(ports)).is_some_and(|(theirs, ours)| {
            theirs.0 <= ours.1 && ours.0 <= theirs.1 && theirs.2 == ours.2
        })
    })
}

fn same_in_ufw(listing: &str, ports: &str) -> Option<String> {
    let is_same = |rule: &&str| match ufw_arguments(rule)[1..] {
        ["log" | "log-all", theirs, ..] | [theirs, ..] => theirs == ufw_rule(ports),
        [] => false,
    };
    listing.lines().filter_map(|line| line.strip_prefix("ufw ")).find(is_same).map(str::to_owned)
}

/// `rule` is like `deny log 10250/tcp comment 'not yet'`.
fn ufw_arguments(rule: &str) -> Vec<&str> {
    let Some((words, comment)) = rule.split_once(" comment '") else {
        return rule.split(' ').collect();
    };
    words.split(' ').chain(["comment", comment.trim_end_matches('\'')]).collect()
}

pub async fn open(firewall: Firewall, ports: &str) -> Result<()> {
    let _lock = LOCK.lock().await;
    let commands = match firewall {
        Firewall::Ufw => {
            vec![Command::new("ufw", ["allow", &ufw_rule(ports), "comment", "nodegraft"])]
        }
        Firewall::Firewalld => firewalld_commands(&[&format!("--add-port={ports}")]).into(),
    };
    for command in commands {
        let what = format!("cannot open {ports} in {}", firewall.name());
        command.run(what, "Open it by hand, then run the command again.").await?;
    }
    Ok(())
}

/// `rule` is the firewall's name and the ports, as the ledger has them. The firewall may have been
/// stopped or removed since.
pub async fn close(rule: &str, displaced: &str) -> Result<()> {
    let _lock = LOCK.lock().await;
    let (firewall, ports) = rule.split_once('/').unwrap_or_default();
    let mut commands = Vec::new();
    if firewall != Firewall::Ufw.name() {
        let removals = firewalld_undoing(&[&format!("--remove-port={ports}")]).await;
        commands.extend(removals.into_iter().map(|(_, command)| command));
        for (had, theirs) in displaced.lines().filter_map(|line| line.split_once(' ')) {
            let returns = firewalld_undoing(&[&format!("--add-port={theirs}")]).await.into_iter();
            commands.extend(returns.filter(|(scope, _)| *scope == had).map(|(_, command)| command));
        }
    } else if process::find("ufw").is_some() {
        commands.push(match displaced {
            "" => Command::new("ufw", ["delete", "allow", &ufw_rule(ports)]),
            theirs => Command::new("ufw", ufw_arguments(theirs)),
        });
    }
    for command in commands {
        command.run(format!("cannot close {ports} in {firewall}"), "Close it by hand.").await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firewalld_absorbs_the_ports_that_share_a_number_with_ours() {
        let listing = "22/tcp 29000-30000/tcp 30022/tcp 30022/udp 32768/tcp";
        let found = Vec::from_iter(overlapping(listing, "30000-32767/tcp"));
        assert_eq!(found, ["29000-30000/tcp", "30022/tcp"]);
    }

    #[test]
    fn ufw_replaces_only_an_inbound_rule_for_the_same_ports() {
        let listing = "Added user rules:\nufw deny out 1:2/tcp\nufw deny from 10.0.0.1\n\
                       ufw limit log 1:2/tcp comment 'not just yet'";
        let rule = same_in_ufw(listing, "1-2/tcp").unwrap_or_default();
        assert_eq!(ufw_arguments(&rule), ["limit", "log", "1:2/tcp", "comment", "not just yet"]);
        assert_eq!(same_in_ufw(listing, "1/tcp"), None);
    }
}
