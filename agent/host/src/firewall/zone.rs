//! firewalld's trusted zone.

use model::{Problem, Result};

use super::{LOCK, SCOPES, firewalld_commands, firewalld_undoing};
use crate::process::Command;

const TRUSTED: &str = "--zone=trusted";

/// The members of firewalld's trusted zone, running and saved.
#[derive(Default)]
pub struct Trusted(Vec<String>);

impl Trusted {
    pub async fn look_up() -> Self {
        let lists = firewalld_commands(&[TRUSTED, "--list-all"]).map(Command::answer);
        Self(
            futures::future::join_all(lists)
                .await
                .into_iter()
                .map(Option::unwrap_or_default)
                .collect(),
        )
    }

    pub fn includes(&self, member: &str) -> bool {
        self.scopes(member) == SCOPES
    }

    /// The first of [`SCOPES`] that has the member.
    pub fn scope_with(&self, member: &str) -> Option<&'static str> {
        self.scopes(member).first().copied()
    }

    /// `member` is like `interface=graft0`, and the listing like `interfaces: graft0 eth1`.
    fn scopes(&self, member: &str) -> Vec<&'static str> {
        let (kind, name) = member.split_once('=').unwrap_or_default();
        let lists_it = |line: &str| {
            let mut words = line.split_whitespace();
            words.next() == Some(&format!("{kind}s:")) && words.any(|word| word == name)
        };
        let scopes = SCOPES.into_iter().zip(&self.0);
        scopes
            .filter(|(_, listing)| listing.lines().any(lists_it))
            .map(|(scope, _)| scope)
            .collect()
    }
}

pub async fn trust(member: &str) -> Result<()> {
    let _lock = LOCK.lock().await;
    for command in firewalld_commands(&[TRUSTED, &format!("--add-{member}")]) {
        let what = format!("cannot add {member} to firewalld's zone trusted");
        command
            .run(what, "If another zone has it, take it out there. Then run the command again.")
            .await?;
    }
    Ok(())
}

/// It stays in the scope that `had` it before.
pub async fn distrust(member: &str, had: Option<&str>) -> Result<()> {
    for (scope, command) in firewalld_undoing(&[TRUSTED, &format!("--remove-{member}")]).await {
        if had != Some(scope) {
            // It fails for a member that is gone already.
            command.output().await?;
        }
    }
    let left = Trusted::look_up().await.scopes(member);
    if left.iter().all(|scope| had == Some(scope)) {
        return Ok(());
    }
    Err(Problem::new(
        format!("cannot take {member} out of firewalld's zone trusted"),
        "firewall-cmd still lists it",
        format!("Run `firewall-cmd {TRUSTED} --remove-{member}`, also with --permanent."),
    ))
}
