//! Every child process has a deadline, and only a transaction outlives it. The children are real, and
//! the clock is paused, so it jumps to the deadline while they block.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use nodegraft_host::process::{Command, deadline};
use nodegraft_host::progress;
use tokio::time::{Instant, timeout};

/// A shell that blocks on a FIFO until the test lets it go on.
struct Blocked {
    _folder: tempfile::TempDir,
    gate: PathBuf,
    report: PathBuf,
}

impl Blocked {
    fn new() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let [gate, report] = ["gate", "report"].map(|name| folder.path().join(name));
        for path in [&gate, &report] {
            nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRWXU).expect("a FIFO");
        }
        Self { _folder: folder, gate, report }
    }

    fn command(&self) -> Command {
        let script = r#"exec 3> "$2"; read line < "$1"; echo progress; echo finished >&3"#;
        Command::new(
            "sh",
            ["-c".as_ref(), script.as_ref(), "sh".as_ref(), &*self.gate, &*self.report],
        )
    }

    /// Waits until the shell has started, without letting the paused clock advance.
    fn attach(&self) -> tokio::task::JoinHandle<std::fs::File> {
        let report = self.report.clone();
        tokio::task::spawn_blocking(move || std::fs::File::open(report).expect("the report"))
    }

    fn release(&self) {
        let mut gate = std::fs::File::options().write(true).open(&self.gate).expect("the gate");
        gate.write_all(b"go\n").expect("a reader");
    }
}

/// Ends when the shell does.
fn said(mut report: std::fs::File) -> String {
    let mut text = String::new();
    report.read_to_string(&mut text).expect("the report");
    text
}

#[tokio::test(start_paused = true)]
async fn a_command_that_hangs_is_killed_at_its_deadline() {
    let unchanged: fn(Command) -> Command = |command| command;
    for (lifetime, limit) in [(unchanged, deadline::SHORT), (Command::long_running, deadline::IDLE)]
    {
        let shell = Blocked::new();
        let report = shell.attach();
        let began = Instant::now();
        assert!(lifetime(shell.command()).output().await.is_err());
        // Its start may count as activity.
        assert!((limit..=limit + deadline::SAMPLE_INTERVAL).contains(&began.elapsed()));
        assert_eq!(said(report.await.unwrap()), "");
    }
}

#[tokio::test(start_paused = true)]
async fn a_transaction_outlives_its_deadline_and_can_still_write() {
    let shell = Blocked::new();
    let report = shell.attach();
    let problem = shell.command().uninterruptible().output().await.err().unwrap();
    assert!(problem.cause.contains("left running"), "{problem}");
    shell.release();
    assert_eq!(said(report.await.unwrap()), "finished\n");
}

#[tokio::test(start_paused = true)]
async fn a_transaction_outlives_a_dropped_future() {
    let shell = Blocked::new();
    let report = shell.attach();
    let output = shell.command().uninterruptible().output();
    assert!(timeout(Duration::from_secs(120), output).await.is_err());
    shell.release();
    assert_eq!(said(report.await.unwrap()), "finished\n");
}

#[tokio::test(start_paused = true)]
async fn a_build_is_waited_for_while_it_works() {
    let began = Instant::now();
    let build = Duration::from_secs(3600);
    let noted = progress::count();
    deadline::of_long_command(|| began.elapsed() <= build).await;
    assert_eq!(began.elapsed(), build + deadline::IDLE);
    assert!(progress::count() - noted >= build.as_secs() / deadline::SAMPLE_INTERVAL.as_secs());
}

#[tokio::test(start_paused = true)]
async fn a_busy_loop_is_not_waited_for_without_end() {
    let began = Instant::now();
    deadline::of_long_command(|| true).await;
    assert_eq!(began.elapsed(), deadline::LONGEST);
}
