//! Runs the machine's own tools. Arguments go to them as they are, never through a shell.

use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use model::text::last_lines;
use model::{Problem, Result, Secret};
use net::ProxyConfig;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::secret_argument;

/// The search path of systemd's services, and not the caller's.
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn find(program: &str) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    };
    PATH.split(':').map(|directory| Path::new(directory).join(program)).find(runs)
}

pub struct Command {
    inner: tokio::process::Command,
    shown: String,
    limit: Option<Duration>,
    secret_flag: Option<&'static str>,
}

pub struct Output {
    shown: String,
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Command {
    pub fn new<S: AsRef<OsStr>>(program: &str, arguments: impl IntoIterator<Item = S>) -> Self {
        let mut inner =
            tokio::process::Command::new(find(program).unwrap_or_else(|| program.into()));
        inner.args(arguments).env("PATH", PATH).env("LC_ALL", "C").env_remove("NOTIFY_SOCKET");
        inner.stdin(Stdio::null()).kill_on_drop(true);
        let words = inner.as_std().get_args().map(OsStr::to_string_lossy).collect::<Vec<_>>();
        let shown = format!("{program} {}", words.join(" "));
        Self { inner, shown, limit: Some(Duration::from_secs(120)), secret_flag: None }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.inner.env(name, value);
        self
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
        self.shown.truncate(self.shown.find(' ').unwrap_or(self.shown.len()));
        self
    }

    /// Lets the program finish even if nodegraft is interrupted or killed. A package manager that
    /// is cut short leaves the machine half configured.
    pub fn uninterruptible(mut self) -> Self {
        self.inner.kill_on_drop(false).process_group(0);
        Self { limit: None, ..self }
    }

    pub async fn output(mut self) -> Result<Output> {
        tracing::debug!("running {}", self.shown);
        let shown = self.shown;
        let failed = |cause: String| {
            Problem::new(
                format!("cannot run `{shown}`"),
                cause,
                "Check that the command works by hand.",
            )
        };
        let run = async {
            // Files, because a pipe would kill a program that outlives us.
            let capture = || memfd_create("output", MFdFlags::MFD_CLOEXEC).map(std::fs::File::from);
            let (out, err) = (capture()?, capture()?);
            let command = self.inner.stdout(out.try_clone()?).stderr(err.try_clone()?);
            let mut child = match self.secret_flag {
                Some(flag) => secret_argument::spawn(command, flag)?,
                None => command.spawn()?,
            };
            let status = child.wait().await?;
            std::io::Result::Ok((status.success(), text_of(out)?, text_of(err)?))
        };
        let result = match self.limit {
            None => run.await,
            Some(limit) => tokio::time::timeout(limit, run)
                .await
                .map_err(|_| failed(format!("it did not finish in {} s", limit.as_secs())))?,
        };
        let (succeeded, stdout, stderr) = result.map_err(|error| failed(error.to_string()))?;
        Ok(Output { shown, succeeded, stdout, stderr })
    }

    /// Gives standard output if the program runs and succeeds.
    pub async fn answer(self) -> Option<String> {
        self.output().await.ok().filter(|output| output.succeeded).map(|output| output.stdout)
    }

    pub async fn run(self, what: impl Into<String>, fix: impl Into<String>) -> Result<()> {
        self.read(what, fix).await.map(drop)
    }

    pub async fn read(self, what: impl Into<String>, fix: impl Into<String>) -> Result<String> {
        let output = self.output().await?;
        match output.succeeded {
            true => Ok(output.stdout),
            false => Err(Problem::new(what, output.complaint(), fix)),
        }
    }
}

fn text_of(mut file: std::fs::File) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Output {
    pub fn complaint(&self) -> String {
        let text = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        let program = self.shown.split(' ').next().unwrap_or_default();
        format!("{program} said: {}", last_lines(text, 6))
    }
}
