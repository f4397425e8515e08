//! Runs a command in a systemd scope of its own, so that stopping the caller's unit or login session
//! does not reach it.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::activity::{self, ProcessEntry};

/// The kernel keeps this many bytes of a process's name.
const NAME_LENGTH: usize = 15;

/// `systemd-run` becomes the command, which so keeps its process ID, environment and descriptors.
fn systemd_run() -> Command {
    let mut command = Command::new(
        super::search_path::find("systemd-run").unwrap_or_else(|| "systemd-run".into()),
    );
    command.args(["--scope", "--quiet", "--collect", "--no-ask-password"]);
    command
}

/// Tried with a command that cannot fail, since systemd's refusal would look like the real one's failure.
pub async fn is_available() -> bool {
    if !Path::new("/run/systemd/system").is_dir() {
        return false;
    }
    let mut trial = tokio::process::Command::from(systemd_run());
    trial.args(["--", "/bin/true"]).env_remove("NOTIFY_SOCKET").kill_on_drop(true);
    trial.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    matches!(timeout(Duration::from_secs(30), trial.status()).await, Ok(Ok(exit)) if exit.success())
}

pub fn around(tool: &str, inner: &Command) -> Command {
    let mut command = systemd_run();
    // A scope outlasts its command if that has left an agent running, so each has a new name.
    command.arg(format!("--unit=nodegraft-{tool}-{}", jiff::Timestamp::now().as_nanosecond()));
    command.arg(format!("--description={tool} for nodegraft"));
    command.arg("--").arg(inner.get_program()).args(inner.get_args());
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command
}

/// The process of an earlier run of this tool, which its caller has stopped waiting for.
pub fn earlier_run(tool: &str) -> Option<u32> {
    let name = &tool[..tool.floor_char_boundary(NAME_LENGTH)];
    let is_in_scope = |id| {
        std::fs::read_to_string(format!("/proc/{id}/cgroup"))
            .is_ok_and(|cgroups| cgroups.contains(&format!("/nodegraft-{tool}-")))
    };
    let is_run =
        |entry: &ProcessEntry| entry.name == name && !entry.is_zombie && is_in_scope(entry.id);
    activity::all_processes().into_iter().find(is_run).map(|entry| entry.id)
}

pub async fn exit_of(id: u32) {
    while ProcessEntry::of(id).is_some_and(|entry| !entry.is_zombie) {
        sleep(Duration::from_millis(200)).await;
    }
}
