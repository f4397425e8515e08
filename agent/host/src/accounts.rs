//! System accounts. They are looked up in the file, because a static binary cannot ask NSS.

use model::{Problem, Result};

use crate::process::Command;

pub fn require_root(command: &str) -> Result<()> {
    let user = nix::unistd::geteuid();
    if user.is_root() {
        return Ok(());
    }
    Err(Problem::new(
        format!("`nodegraft {command}` must run as root"),
        format!("it runs as user {user}, who cannot read or change the node's files"),
        "Run it again with sudo.",
    ))
}

pub fn exists(name: &str) -> bool {
    is_listed("/etc/passwd", name)
}

pub fn uid(name: &str) -> Result<u32> {
    let accounts = std::fs::read("/etc/passwd").unwrap_or_default();
    let uid = String::from_utf8_lossy(&accounts).lines().find_map(|line| {
        let fields = line.strip_prefix(name)?.strip_prefix(':')?;
        fields.split(':').nth(1)?.parse().ok()
    });
    uid.ok_or_else(|| {
        let what = format!("cannot find the account {name}");
        Problem::new(what, "/etc/passwd does not list it", "Run `nodegraft repair`.")
    })
}

fn is_listed(file: &str, name: &str) -> bool {
    let accounts = std::fs::read(file).unwrap_or_default();
    String::from_utf8_lossy(&accounts).lines().any(|line| line.split(':').next() == Some(name))
}

/// An account with no home directory and no shell.
pub async fn create(name: &str) -> Result<()> {
    Command::new("systemd-sysusers", ["--inline", &format!("u {name} - {name}")])
        .run(
            format!("cannot create the account {name}"),
            format!("Create it with `useradd --system {name}`."),
        )
        .await
}

/// `userdel` takes the group too, unless it is interrupted.
pub async fn remove(name: &str) -> Result<()> {
    for (file, tool) in [("/etc/passwd", "userdel"), ("/etc/group", "groupdel")] {
        if is_listed(file, name) {
            let what = format!("cannot remove the account {name}");
            Command::new(tool, ["--", name]).run(what, "Remove it by hand.").await?;
        }
    }
    Ok(())
}
