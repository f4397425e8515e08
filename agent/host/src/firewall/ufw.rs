//! ufw takes two rules for the same ports for one, whatever their actions, and keeps the later. So ours
//! is added only where the owner has none, and is known by its comment.

use model::Result;
use model::firewall::allow::PortRange;
use tokio::sync::Mutex;

use crate::process::{self, Command};

const COMMENT: &str = "nodegraft";

/// Its commands read, change and write one file of rules.
static LOCK: Mutex<()> = Mutex::const_new(());

pub(super) async fn is_active() -> bool {
    // Every Ubuntu has ufw, and most have it switched off.
    let settings = std::fs::read_to_string("/etc/ufw/ufw.conf").unwrap_or_default();
    if settings.lines().any(|line| line.trim() == "ENABLED=no") || process::find("ufw").is_none() {
        return false;
    }
    let status = Command::new("ufw", ["status"]).answer().await;
    status.is_some_and(|text| text.starts_with("Status: active"))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Nodegraft,
    Owner,
}

/// What `ufw show added` prints.
pub struct UfwRules(String);

impl UfwRules {
    pub async fn list() -> Result<Self> {
        let fix = "Check that it runs, then run the command again.";
        Command::new("ufw", ["show", "added"])
            .read("cannot list the rules of ufw", fix)
            .await
            .map(Self)
    }

    /// Of the inbound rule for just these ports from anywhere.
    pub fn author(&self, ports: PortRange) -> Option<Author> {
        self.0.lines().filter_map(|line| line.strip_prefix("ufw ")).find_map(
            |rule| match &arguments(rule)[..] {
                ["allow", own, "comment", COMMENT] if own.parse() == Ok(ports) => {
                    Some(Author::Nodegraft)
                }
                [_, "log" | "log-all", own, ..] | [_, own, ..] if own.parse() == Ok(ports) => {
                    Some(Author::Owner)
                }
                _ => None,
            },
        )
    }
}

/// `rule` is like `deny log 10250/tcp comment 'not yet'`.
fn arguments(rule: &str) -> Vec<&str> {
    let Some((words, comment)) = rule.split_once(" comment '") else {
        return rule.split(' ').collect();
    };
    words.split(' ').chain(["comment", comment.trim_end_matches('\'')]).collect()
}

fn written(ports: PortRange) -> String {
    format!("{}/{}", ports.numbers(':'), ports.transport)
}

pub async fn open(ports: PortRange) -> Result<()> {
    let _lock = LOCK.lock().await;
    if UfwRules::list().await?.author(ports).is_some() {
        return Ok(());
    }
    let allow = Command::new("ufw", ["allow", &written(ports), "comment", COMMENT]);
    allow
        .run(format!("cannot open {ports} in ufw"), "Open it by hand, then run the command again.")
        .await
}

/// Takes our rule out, or puts the one that it has `displaced` in its place. ufw may have been removed.
pub async fn close(ports: PortRange, displaced: Option<&str>) -> Result<()> {
    let _lock = LOCK.lock().await;
    if process::find("ufw").is_none()
        || UfwRules::list().await?.author(ports) != Some(Author::Nodegraft)
    {
        return Ok(());
    }
    let command = match displaced {
        Some(theirs) => Command::new("ufw", arguments(theirs)),
        None => Command::new("ufw", ["delete", "allow", &written(ports)]),
    };
    command.run(format!("cannot close {ports} in ufw"), "Close it by hand.").await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_allow_with_our_comment_is_ours() {
        let rules = UfwRules(
            "Added user rules:\nufw deny out 5/tcp\nufw deny from 10.0.0.1\n\
             ufw limit log 1:2/tcp comment 'not just yet'\nufw allow 3/udp comment 'nodegraft'\n\
             ufw deny 4/tcp comment 'nodegraft'"
                .into(),
        );
        let authors = ["1-2/tcp", "1/tcp", "3/udp", "4/tcp", "5/tcp"]
            .map(|ports| rules.author(ports.parse().unwrap()));
        assert_eq!(
            authors,
            [Some(Author::Owner), None, Some(Author::Nodegraft), Some(Author::Owner), None]
        );
        assert_eq!(
            arguments("limit 1/tcp comment 'not yet'"),
            ["limit", "1/tcp", "comment", "not yet"]
        );
    }
}
