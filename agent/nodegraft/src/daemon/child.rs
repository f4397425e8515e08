//! The process that runs one reconcile. It is given the Node as JSON on standard input, and answers
//! with a line of JSON for each [`Message`].

use std::process::Stdio;
use std::time::Duration;

use engine::linux::Linux;
use engine::ops::repair::{self, Caller, RepairReport};
use engine::resources::HostOptions;
use engine::state::NodeSnapshot;
use host::{process, progress};
use model::health::Health;
use model::{Problem, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::sleep;

use super::backoff::MAX_DELAY;
use crate::failure::Failure;
use crate::output;

const REPORT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// It has got somewhere since its last message.
    Progress,
    /// It is still at work on an upgrade, and has repaired the node meanwhile.
    Assessed(Health),
    Finished(RepairReport),
}

/// A running reconcile. Dropping it ends it.
pub trait Reconcile {
    /// Loses nothing if it is cancelled. Fails if the reconcile has crashed.
    async fn next_message(&mut self) -> Result<Message>;
}

pub struct ReconcileProcess {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    /// Held until the process has exited.
    report: Option<RepairReport>,
}

impl ReconcileProcess {
    /// Without a `snapshot`, the reconcile asks the API server itself.
    pub fn spawn(snapshot: Option<NodeSnapshot>) -> Result<Self> {
        let input = serde_json::to_vec(&snapshot).map_err(crashed)?;
        let mut command = Command::new(host::detect::own_binary());
        command.arg0("nodegraft").args(["daemon", "--reconcile-once"]).env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut child = command.spawn().map_err(crashed)?;
        let mut stdin = child.stdin.take().expect("it is piped");
        let stdout = child.stdout.take().expect("it is piped");
        tokio::spawn(async move { stdin.write_all(&input).await });
        Ok(Self { child, lines: BufReader::new(stdout).lines(), report: None })
    }
}

impl Reconcile for ReconcileProcess {
    async fn next_message(&mut self) -> Result<Message> {
        while let Some(line) = self.lines.next_line().await.map_err(crashed)? {
            match serde_json::from_str(&line).map_err(crashed)? {
                Message::Finished(report) => self.report = Some(report),
                message => return Ok(message),
            }
        }
        let status = self.child.wait().await.map_err(crashed)?;
        self.report.take().map(Message::Finished).ok_or_else(|| crashed(status))
    }
}

impl Drop for ReconcileProcess {
    fn drop(&mut self) {
        process::kill_group(&self.child);
    }
}

fn crashed(cause: impl ToString) -> Problem {
    let what = "a reconcile of the daemon has failed";
    Problem::new(what, cause.to_string(), "Run `nodegraft repair --verbose`.")
}

/// `daemon --reconcile-once`.
pub async fn reconcile_once() -> Result<(), Failure> {
    host::accounts::require_root("daemon")?;
    // systemd kills only the daemon's main process, and an orphan would keep the converge lock.
    process::end_with_parent();
    let snapshot = serde_json::from_reader(std::io::stdin().lock()).map_err(|error| {
        let fix = "Run `nodegraft repair` instead.";
        Problem::new("standard input holds no Node", error.to_string(), fix)
    })?;
    let caller = Caller::Daemon(snapshot);
    let machine = this_machine(MAX_DELAY);
    let report = tokio::select! {
        biased;
        report = Box::pin(repair::run(&machine, &caller)) => report,
        failed = report_progress(&machine) => return Err(failed.into()),
    };
    Ok(send(&Message::Finished(report))?)
}

async fn report_progress(machine: &Linux) -> Problem {
    let mut reported = progress::count();
    let mut assessment = None;
    loop {
        sleep(REPORT_INTERVAL).await;
        // An assessment waits for one interval, since the last is followed at once by the report.
        let message = match std::mem::replace(&mut assessment, machine.take_assessment()) {
            Some(health) => Message::Assessed(health),
            None if progress::count() != reported => Message::Progress,
            None => continue,
        };
        reported = progress::count();
        if let Err(problem) = send(&message) {
            return problem;
        }
    }
}

fn send(message: &Message) -> Result<()> {
    output::line(&serde_json::to_string(message).map_err(crashed)?)
}

fn this_machine(package_lock_timeout: Duration) -> Linux {
    let progress = crate::console::download_progress();
    Linux::new(HostOptions { package_lock_timeout, progress, in_daemon: true })
}
