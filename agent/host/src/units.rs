//! systemd's units, through `systemctl`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use model::{Problem, Result};

use crate::process::{self, Command};

pub struct Unit(BTreeMap<String, String>);

impl Unit {
    pub async fn look_up(name: &str) -> Result<Self> {
        let properties = "--property=LoadState,ActiveState,SubState,UnitFileState,FragmentPath,\
            NeedDaemonReload,MainPID,InvocationID";
        let output = Command::new("systemctl", ["show", properties, "--", name]).output().await?;
        if !output.succeeded {
            let what = format!("cannot ask systemd about {name}");
            return Err(Problem::new(what, output.complaint(), "Check `systemctl status`."));
        }
        let pairs = output.stdout.lines().filter_map(|line| line.split_once('='));
        Ok(Self(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()))
    }

    fn get(&self, property: &str) -> &str {
        self.0.get(property).map_or("", String::as_str)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.get("ActiveState"), "active" | "reloading")
    }

    pub fn starts_at_boot(&self) -> bool {
        matches!(self.get("UnitFileState"), "enabled" | "static")
    }

    fn is_stale(&self, file: Option<&str>) -> bool {
        self.get("LoadState") != "loaded"
            || self.get("NeedDaemonReload") == "yes"
            || file.is_some_and(|file| file != self.get("FragmentPath"))
    }
}

pub async fn enable(name: &str) -> Result<()> {
    let fix =
        format!("If it is masked, run `systemctl unmask {name}`. Then run the command again.");
    Command::new("systemctl", ["enable", "--", name])
        .run(format!("cannot enable {name}"), fix)
        .await
}

pub async fn reload() -> Result<()> {
    Command::new("systemctl", ["daemon-reload"])
        .run("cannot reload systemd", "Check `systemctl status`.")
        .await
}

/// Starts the unit afresh. systemd is reloaded only if it has not seen the unit's file yet, because
/// a reload can take devices away from running containers.
pub async fn restart(name: &str, file: Option<&str>) -> Result<()> {
    if Unit::look_up(name).await?.is_stale(file) {
        reload().await?;
    }
    let output = Command::new("systemctl", ["restart", "--", name]).output().await?;
    if output.succeeded {
        return Ok(());
    }
    let run = Unit::look_up(name).await?;
    let cause = last_words(run.get("InvocationID")).await.unwrap_or_else(|| output.complaint());
    Err(failed(name, "did not start", cause))
}

/// Resolves when the unit stops or crashes, with what it said last. A restart is neither.
pub async fn exit_of(name: &str) -> Problem {
    loop {
        let run = match Unit::look_up(name).await {
            Ok(run) => run,
            Err(problem) => return problem,
        };
        if run.get("SubState").starts_with("auto-restart")
            || matches!(run.get("ActiveState"), "failed" | "inactive")
        {
            let cause = last_words(run.get("InvocationID")).await;
            return failed(
                name,
                "has exited",
                cause.unwrap_or_else(|| "it logged no reason".into()),
            );
        }
        // Kernels as old as RHEL 8's have no event for the end of a process that is not our child.
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            if !Path::new("/proc").join(run.get("MainPID")).join("comm").exists() {
                break;
            }
        }
    }
}

fn failed(name: &str, how: &str, cause: String) -> Problem {
    let fix = format!(
        "Correct the setting that it names, then run the command again. `journalctl -u {name}` has its log."
    );
    Problem::new(format!("{name} {how}"), cause, fix)
}

async fn last_words(invocation: &str) -> Option<String> {
    // The journal may still be reading what the process wrote.
    Command::new("journalctl", ["--sync"]).answer().await;
    let run = format!("_SYSTEMD_INVOCATION_ID={invocation}");
    let log = Command::new("journalctl", ["--no-pager", "-q", "-o", "cat", "-n", "400", &run])
        .answer()
        .await?;
    // Go programs mark errors with a leading E or F and a date, or with a level.
    let is_error = |line: &&str| {
        let klog =
            line.starts_with(['E', 'F']) && line.as_bytes().get(1).is_some_and(u8::is_ascii_digit);
        klog || line.starts_with("Error")
            || line.starts_with("containerd:")
            || line.contains("level=fatal")
    };
    let errors: Vec<&str> = log.lines().filter(is_error).collect();
    let words = if errors.is_empty() {
        process::last_lines(&log, 3)
    } else {
        process::last_lines(&errors.join("\n"), 1)
    };
    Some(words).filter(|words| !words.is_empty())
}
