//! Runs the machine's own tools. Arguments go to them as they are, never through a shell. Each
//! has a deadline.

mod activity;
pub mod deadline;
mod scope;
mod search_path;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use model::text::last_lines;
use model::{Problem, Result, Secret};
use net::ProxyConfig;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::Child;

use self::activity::Activity;
use self::search_path::PATH;
pub use self::search_path::find;
use crate::{progress, secret_argument};

/// About 6 s in all.
const REPEATS: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_times(7);

/// Has the kernel kill this process when its parent ends, however that does.
pub fn end_with_parent() {
    if let Err(error) = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL) {
        tracing::debug!("cannot follow the parent process: {error}");
    }
}

/// Kills a child that leads a process group, with the commands that it runs. Uninterruptible ones
/// are not in that group.
pub fn kill_group(leader: &Child) {
    if let Some(id) = leader.id() {
        let _ = killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL);
    }
}

pub struct Command {
    inner: tokio::process::Command,
    tool: String,
    shown: String,
    lifetime: Lifetime,
    secret_flag: Option<&'static str>,
    input: Option<String>,
    is_transient: fn(&Output) -> bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lifetime {
    Short,
    Long,
    Uninterruptible,
}

/// Files, because a closed pipe would kill a command that outlives its caller.
struct Capture {
    stdout: File,
    stderr: File,
}

pub struct Output {
    pub(crate) tool: String,
    pub succeeded: bool,
    /// The one that has ended it.
    signal: Option<Signal>,
    pub stdout: String,
    pub stderr: String,
}

impl Command {
    pub fn new<S: AsRef<OsStr>>(tool: &str, arguments: impl IntoIterator<Item = S>) -> Self {
        let mut inner = tokio::process::Command::new(find(tool).unwrap_or_else(|| tool.into()));
        inner.args(arguments).env("PATH", PATH).env("LC_ALL", "C").env_remove("NOTIFY_SOCKET");
        let words = inner.as_std().get_args().map(OsStr::to_string_lossy).collect::<Vec<_>>();
        let shown = format!("{tool} {}", words.join(" "));
        Self {
            inner,
            tool: tool.into(),
            shown,
            lifetime: Lifetime::Short,
            secret_flag: None,
            input: None,
            is_transient: |_| false,
        }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.inner.env(name, value);
        self
    }

    /// For its standard input.
    pub fn input(self, text: String) -> Self {
        Self { input: Some(text), ..self }
    }

    /// Adds a last argument, `flag=SECRET`, that other users cannot see.
    pub fn secret_flag(mut self, flag: &'static str, secret: &Secret) -> Self {
        self.inner.arg(format!("{flag}=hidden")).env(flag, secret.expose());
        Self { secret_flag: Some(flag), ..self }
    }

    /// Gives it this proxy, and no other.
    pub fn proxied(mut self, proxy: &ProxyConfig) -> Self {
        for name in ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY"] {
            self.inner.env_remove(name).env_remove(name.to_lowercase());
        }
        let variables = proxy.settings().variables();
        variables.iter().fold(self, |command, (name, value)| command.env(name, value.expose()))
    }

    /// Keeps the arguments out of messages.
    pub fn unlogged(mut self) -> Self {
        self.shown.clone_from(&self.tool);
        self
    }

    /// Runs it again, for a few seconds, after each failure of this kind.
    pub(crate) fn retried_when(self, is_transient: fn(&Output) -> bool) -> Self {
        Self { is_transient, ..self }
    }

    /// For a download or the like, which may take as long as it keeps working.
    pub fn long_running(self) -> Self {
        Self { lifetime: Lifetime::Long, ..self }
    }

    /// For a package transaction or the like, which would leave the machine half configured if it were
    /// cut short. It runs to its end even if the wait for it is given up, or nodegraft is killed.
    pub fn uninterruptible(self) -> Self {
        Self { lifetime: Lifetime::Uninterruptible, ..self }
    }

    pub async fn output(mut self) -> Result<Output> {
        tracing::debug!("running {}", self.shown);
        if self.lifetime == Lifetime::Uninterruptible {
            self.wait_for_earlier_run().await?;
            if scope::is_available().await {
                self.inner = scope::around(&self.tool, self.inner.as_std()).into();
            }
            // Ctrl-C goes to the caller's process group, as does the daemon's signal to a stuck reconcile.
            self.inner.process_group(0);
        }
        let mut outcome = self.spawn_and_wait().await;
        for delay in REPEATS.build() {
            if !outcome.as_ref().is_ok_and(|it| !it.succeeded && (self.is_transient)(it)) {
                break;
            }
            tokio::time::sleep(delay).await;
            outcome = self.spawn_and_wait().await;
        }
        progress::note();
        outcome
    }

    async fn spawn_and_wait(&mut self) -> Result<Output> {
        let (mut child, capture) = self.spawn().map_err(|error| self.failed(error))?;
        let id = child.id().unwrap_or_default();
        let status = tokio::select! {
            biased;
            status = child.wait() => status.map_err(|error| self.failed(error))?,
            problem = self.deadline(id) => return Err(problem),
        };
        Ok(Output {
            tool: self.tool.clone(),
            succeeded: status.success(),
            signal: status.signal().and_then(|number| number.try_into().ok()),
            stdout: text_of(capture.stdout).map_err(|error| self.failed(error))?,
            stderr: text_of(capture.stderr).map_err(|error| self.failed(error))?,
        })
    }

    fn spawn(&mut self) -> io::Result<(Child, Capture)> {
        let file = || memfd_create("stdio", MFdFlags::MFD_CLOEXEC).map(File::from);
        let capture = Capture { stdout: file()?, stderr: file()? };
        self.inner.stdin(Stdio::null());
        if let Some(text) = &self.input {
            let mut input = file()?;
            input.write_all(text.as_bytes())?;
            input.rewind()?;
            self.inner.stdin(input);
        }
        self.inner.stdout(capture.stdout.try_clone()?).stderr(capture.stderr.try_clone()?);
        self.inner.kill_on_drop(self.lifetime != Lifetime::Uninterruptible);
        let child = match self.secret_flag {
            Some(flag) => secret_argument::spawn(&mut self.inner, flag)?,
            None => self.inner.spawn()?,
        };
        Ok((child, capture))
    }

    /// Two at once would get in each other's way, and pile up behind one that hangs.
    async fn wait_for_earlier_run(&self) -> Result<()> {
        let Some(id) = scope::earlier_run(&self.tool) else { return Ok(()) };
        tracing::info!("waiting for an earlier {} (process {id}) to finish", self.tool);
        tokio::select! {
            () = scope::exit_of(id) => Ok(()),
            problem = self.deadline(id) => Err(problem),
        }
    }

    /// Resolves when the process has had its time.
    async fn deadline(&self, id: u32) -> Problem {
        let mut activity = Activity::of(id);
        let long = deadline::of_long_command(|| activity.has_worked());
        match self.lifetime {
            Lifetime::Short => self.failed(deadline::of_short_command().await),
            Lifetime::Long => self.failed(long.await),
            Lifetime::Uninterruptible => Problem::new(
                format!("{} (process {id}) has not finished", self.tool),
                format!("{}, and is left running because stopping it could do damage", long.await),
                format!(
                    "See what it waits for with `systemctl status {id}`. Once it has ended, run the command again."
                ),
            ),
        }
    }

    fn failed(&self, cause: impl ToString) -> Problem {
        let what = format!("cannot run `{}`", self.shown);
        Problem::new(what, cause.to_string(), "Check that the command works by hand.")
    }

    /// Gives standard output if the command runs and succeeds.
    pub async fn answer(self) -> Option<String> {
        self.output().await.ok().filter(|output| output.succeeded).map(|output| output.stdout)
    }

    pub async fn run(self, what: impl Into<String>, fix: impl Into<String>) -> Result<()> {
        self.read(what, fix).await.map(drop)
    }

    pub async fn read(self, what: impl Into<String>, fix: impl Into<String>) -> Result<String> {
        let output = self.output().await?;
        if !output.succeeded {
            return Err(Problem::new(what, output.error_message(), fix));
        }
        Ok(output.stdout)
    }
}

fn text_of(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Output {
    pub fn error_message(&self) -> String {
        let text = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        match self.signal {
            Some(signal) if text.trim().is_empty() => {
                format!("{} was ended by {signal}", self.tool)
            }
            _ => format!("{} said: {}", self.tool, last_lines(text, 6)),
        }
    }
}
