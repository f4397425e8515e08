//! systemd's units, through `systemctl`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use model::redact::Redactor;
use model::{Problem, Result, paths};
use nix::time::{ClockId, clock_gettime};

use crate::process::Command;

/// What systemctl says when it has not reached systemd, or has lost it.
const LOST_CONNECTION: [&str; 5] = [
    "Transport endpoint is not connected",
    "Connection reset by peer",
    "Failed to connect to",
    "disconnected from message bus",
    "D-Bus connection terminated",
];

/// systemd may drop a connection during a boot, and does so when its own package is upgraded.
pub(crate) fn systemctl<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    Command::new("systemctl", arguments).retried_when(|output| {
        is_booted() && LOST_CONNECTION.iter().any(|words| output.stderr.contains(words))
    })
}

#[derive(Default)]
pub struct Unit(BTreeMap<String, String>);

impl Unit {
    pub async fn look_up(name: &str) -> Result<Self> {
        Ok(Self::look_up_all(&[name]).await?.pop().unwrap_or_default())
    }

    /// In the order of `names`.
    pub async fn look_up_all(names: &[&str]) -> Result<Vec<Self>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let properties = "--property=LoadState,ActiveState,SubState,UnitFileState,FragmentPath,\
            NeedDaemonReload,DropInPaths,MainPID,ExecMainPID,Result,InvocationID,Job,\
            ActiveEnterTimestampMonotonic";
        let arguments = ["show", properties, "--"].into_iter().chain(names.iter().copied());
        let output = systemctl(arguments).output().await?;
        if !output.succeeded {
            let what = format!("cannot ask systemd about {}", names.join(", "));
            return Err(Problem::new(what, output.error_message(), "Check `systemctl status`."));
        }
        let unit = |text: &str| {
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            Self(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
        };
        Ok(output.stdout.split("\n\n").map(unit).collect())
    }

    fn get(&self, property: &str) -> &str {
        self.0.get(property).map_or("", String::as_str)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.get("ActiveState"), "active" | "reloading")
    }

    /// That includes the pause before systemd restarts it.
    pub fn is_starting(&self) -> bool {
        self.get("ActiveState") == "activating"
    }

    /// systemd's ID for this run of the unit.
    pub fn invocation(&self) -> &str {
        self.get("InvocationID")
    }

    pub fn exists(&self) -> bool {
        self.get("LoadState") != "not-found"
    }

    /// systemd is about to start or stop it, or is doing so.
    pub fn has_job(&self) -> bool {
        !matches!(self.get("Job"), "" | "0")
    }

    pub fn running_for(&self) -> Duration {
        let since = self.get("ActiveEnterTimestampMonotonic").parse().unwrap_or_default();
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
        now.saturating_sub(Duration::from_micros(since))
    }

    /// The variables of its main process, as `NAME=value`.
    pub fn environment(&self) -> Vec<String> {
        self.of_process("environ")
    }

    pub fn arguments(&self) -> Vec<String> {
        self.of_process("cmdline")
    }

    /// The binary that its main process runs, even if that has been replaced on the disk.
    pub fn executable(&self) -> Option<std::path::PathBuf> {
        self.is_running().then(|| format!("/proc/{}/exe", self.get("MainPID")).into())
    }

    fn of_process(&self, file: &str) -> Vec<String> {
        let block = std::fs::read(format!("/proc/{}/{file}", self.get("MainPID")));
        String::from_utf8_lossy(&block.unwrap_or_default()).split('\0').map(str::to_owned).collect()
    }

    pub fn starts_at_boot(&self) -> bool {
        matches!(self.get("UnitFileState"), "enabled" | "static")
    }

    fn is_stale(&self, file: Option<&str>) -> bool {
        self.get("LoadState") != "loaded"
            || self.get("NeedDaemonReload") == "yes"
            || file.is_some_and(|file| file != self.get("FragmentPath"))
    }

    /// `NeedDaemonReload` misses a drop-in whose directory is new.
    fn lacks_drop_in_of(&self, directory: &Path) -> bool {
        let files = std::fs::read_dir(directory).into_iter().flatten().flatten();
        let files = files.filter(|file| file.path().is_file());
        files
            .filter_map(|file| file.file_name().into_string().ok())
            .filter(|name| name.ends_with(".conf") && !name.starts_with('.'))
            .any(|name| !self.get("DropInPaths").contains(&format!("/{name}")))
    }
}

/// It is not while an image is being built.
pub fn is_booted() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub async fn is_shutting_down() -> Result<bool> {
    let state = systemctl(["is-system-running"]).output().await?;
    Ok(state.stdout.trim() == "stopping")
}

pub async fn enable(name: &str) -> Result<()> {
    let fix =
        format!("If it is masked, run `systemctl unmask {name}`. Then run the command again.");
    systemctl(["enable", "--", name]).run(format!("cannot enable {name}"), fix).await
}

/// Unlike `systemctl disable`, this works whatever has become of the unit's file, and does not
/// reload systemd.
pub fn disable(name: &str) -> Result<()> {
    start_links(name).iter().try_for_each(|link| artifacts::files::remove(link))
}

/// Where `systemctl enable` links our units.
pub fn start_links(name: &str) -> [PathBuf; 2] {
    ["multi-user", "sockets"]
        .map(|target| paths::unit_file(&format!("{target}.target.wants/{name}")).into())
}

pub async fn stop(name: &str) -> Result<()> {
    let output = systemctl(["stop", "--", name]).output().await?;
    if !output.succeeded && Unit::look_up(name).await?.is_running() {
        let fix = format!("Check `systemctl status {name}`.");
        return Err(Problem::new(format!("cannot stop {name}"), output.error_message(), fix));
    }
    systemctl(["reset-failed", "--", name]).answer().await;
    Ok(())
}

/// Runs a command as a service that exists only until it ends.
pub async fn start_transient(name: &str, description: &str, command: &[&str]) -> Result<()> {
    let options = [format!("--unit={name}"), format!("--description={description}")];
    let fixed = ["--quiet", "--collect", "--no-ask-password", "--"];
    let arguments = options.iter().map(String::as_str).chain(fixed).chain(command.iter().copied());
    Command::new("systemd-run", arguments)
        .run(format!("cannot start {name}"), "See `journalctl -u nodegraft`.")
        .await
}

pub async fn start_later(name: &str) {
    systemctl(["start", "--no-block", "--", name]).answer().await;
}

pub async fn restart_later_if_running(name: &str) {
    systemctl(["try-restart", "--no-block", "--", name]).answer().await;
}

/// For a process of the unit itself, which would not live to see the end of the stop.
pub async fn stop_later(name: &str) {
    systemctl(["stop", "--no-block", "--", name]).answer().await;
}

/// A hung process may never act on the signal that asks it to stop. Containers are not touched.
pub async fn kill(name: &str) {
    systemctl(["kill", "--kill-who=main", "--signal=KILL", "--", name]).answer().await;
}

/// Every process in the unit, and in those below it.
pub async fn kill_all(name: &str) {
    systemctl(["kill", "--signal=KILL", "--", name]).answer().await;
}

/// systemd is reloaded only if it has not seen the unit's file yet, because a reload can take
/// devices away from running containers.
pub async fn load(name: &str, file: Option<&str>) -> Result<()> {
    let unit = Unit::look_up(name).await?;
    let drop_ins = paths::unit_file(&format!("{name}.d"));
    if unit.is_stale(file) || unit.lacks_drop_in_of(Path::new(&drop_ins)) {
        reload().await?;
    }
    Ok(())
}

pub async fn reload() -> Result<()> {
    systemctl(["daemon-reload"]).run("cannot reload systemd", "Check `systemctl status`.").await
}

pub async fn restart(name: &str, file: Option<&str>) -> Result<()> {
    load(name, file).await?;
    // systemd limits the stop and the start, and may allow them more than an ordinary command has.
    let restart = systemctl(["restart", "--", name]).long_running();
    let output = crate::progress::while_waiting(restart.output()).await?;
    if output.succeeded {
        return Ok(());
    }
    let run = Unit::look_up(name).await?;
    let cause = last_error(name, &run).await.unwrap_or_else(|| output.error_message());
    Err(failed(name, "did not start", cause))
}

/// The last error of a unit that is down because it has failed, and not because it was stopped.
pub async fn crash_of(name: &str) -> Option<Problem> {
    let run = Unit::look_up(name).await.ok()?;
    if run.is_running() || matches!(run.get("Result"), "" | "success") {
        return None;
    }
    let fix = format!(
        "`journalctl -u {name}` has its log. Once it is corrected, run `nodegraft repair`."
    );
    Some(exited(name, &run).await.fixed_by(fix))
}

async fn exited(name: &str, run: &Unit) -> Problem {
    let cause = last_error(name, run).await;
    failed(name, "has exited", cause.unwrap_or_else(|| "it logged no reason".into()))
}

/// Resolves when the unit stops or crashes, with its last error. A restart is neither.
pub async fn exit_of(name: &str) -> Problem {
    loop {
        let run = match Unit::look_up(name).await {
            Ok(run) => run,
            Err(problem) => return problem,
        };
        if run.get("SubState").starts_with("auto-restart")
            || (matches!(run.get("ActiveState"), "failed" | "inactive") && !run.has_job())
        {
            return exited(name, &run).await;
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

/// The end of what the unit's latest run has logged.
pub async fn log_of(name: &str) -> Option<String> {
    log_of_run(name, &Unit::look_up(name).await.ok()?).await
}

async fn log_of_run(name: &str, run: &Unit) -> Option<String> {
    // The journal may still be reading what the process wrote.
    Command::new("journalctl", ["--sync"]).answer().await;
    // Lines that it reads after the unit has ended lack the invocation ID, but have the process's.
    let matches = [
        format!("_SYSTEMD_INVOCATION_ID={}", run.get("InvocationID")),
        "+".into(),
        format!("_SYSTEMD_UNIT={name}"),
        format!("_PID={}", run.get("ExecMainPID")),
    ];
    let options = ["--no-pager", "--boot", "-q", "-o", "cat", "-n", "400"].map(String::from);
    let log = Command::new("journalctl", options.iter().chain(&matches)).answer().await?;
    // Lines of it go into the Node's condition. A service may quote its settings, or a proxy's URL.
    let settings = crate::system_files::text(paths::CONTAINERD_CONFIG);
    Some(Redactor::new([], &[settings]).clean(&log))
}

async fn last_error(name: &str, run: &Unit) -> Option<String> {
    let log = log_of_run(name, run).await?;
    // Go binaries mark errors with a leading E or F and a date, or with a level.
    let is_error = |line: &&str| {
        let klog =
            line.starts_with(['E', 'F']) && line.as_bytes().get(1).is_some_and(u8::is_ascii_digit);
        klog || line.starts_with("Error")
            || line.starts_with("panic:")
            || line.starts_with("containerd:")
            || line.contains("level=fatal")
    };
    let errors: Vec<&str> = log.lines().filter(is_error).collect();
    let message = if errors.is_empty() {
        model::text::last_lines(&log, 3)
    } else {
        model::text::last_lines(&errors.join("\n"), 1)
    };
    if message.is_empty() { None } else { Some(message) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drop_in_that_systemd_has_not_listed_calls_for_a_reload() {
        let directory = tempfile::TempDir::new().unwrap();
        let unit = Unit([("DropInPaths".into(), "/etc/a.service.d/10-seen.conf".into())].into());
        assert!(!unit.lacks_drop_in_of(&directory.path().join("none")));
        for name in ["10-seen.conf", ".hidden.conf", "20-new.conf.bak"] {
            std::fs::write(directory.path().join(name), "").unwrap();
        }
        assert!(!unit.lacks_drop_in_of(directory.path()));
        std::fs::write(directory.path().join("20-new.conf"), "").unwrap();
        assert!(unit.lacks_drop_in_of(directory.path()));
    }
}
