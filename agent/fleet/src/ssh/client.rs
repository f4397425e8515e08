//! Connections to one machine. Every connection runs one script as root, which arrives on standard input,
//! so no text of the user's and no secret is ever in a command line.

use std::cell::RefCell;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use model::os::Arch;
use model::{Problem, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use super::askpass::{AcceptedKeys, Askpass};
use super::failure;
use super::host_key::{HostKey, HostKeyPrompt};
use super::settings::{SshSettings, no_ssh};
use super::target::Target;
use crate::terminal::printable;

/// The login shell may be any, so this has nothing but one pair of single quotes.
const RUN_SCRIPT: &str = r#"sh -c 'read -r script; eval "$(printf %s "$script" | base64 -d)"'"#;
const MAX_OUTPUT: u64 = 16 << 20;

pub struct SshClient {
    target: Target,
    settings: SshSettings,
    /// They hold for later connections even where `known_hosts` cannot be written.
    accepted_keys: RefCell<Vec<HostKey>>,
}

/// How one connection has ended.
pub struct SshExit {
    /// What ssh, sudo and the script wrote to standard error, then the login shell's last line.
    stderr: String,
    /// ssh itself failed, as against the script.
    pub is_connection_error: bool,
    /// The unknown host key at which the connection stopped.
    refused_key: Option<HostKey>,
}

impl SshClient {
    /// Only reads ssh's configuration.
    pub async fn new(target: &Target) -> Result<Self> {
        let settings = SshSettings::read(target).await?;
        Ok(Self { target: target.clone(), settings, accepted_keys: RefCell::default() })
    }

    /// Logs in, and so also shows that root's privileges can be had. Only here is an unknown host key
    /// accepted, so nothing secret has been sent before.
    pub async fn architecture(&self, host_keys: &HostKeyPrompt<'_>) -> Result<Arch> {
        let script = r#"echo "nodegraft machine $(uname -m)""#;
        loop {
            let mut machine = None;
            let on_line = |_: &str, text: &str| machine = Some(text.to_owned());
            let accepted =
                if self.target.accept_new_host_keys { AcceptedKeys::Any } else { self.accepted() };
            let exit = self.connect(&accepted, script, &[], None, on_line).await?;
            if let Some(key) = exit.refused_key {
                host_keys.confirm(&key, &self.target.name).await?;
                self.accepted_keys.borrow_mut().push(key);
                continue;
            }
            return Arch::identify(&machine.ok_or_else(|| self.explain(&exit))?);
        }
    }

    fn accepted(&self) -> AcceptedKeys {
        AcceptedKeys::Only(self.accepted_keys.borrow().clone())
    }

    pub fn explain(&self, exit: &SshExit) -> Problem {
        match &exit.refused_key {
            Some(key) => key.unknown(&self.target.name),
            None => failure::explain(&self.target, &self.settings, &exit.stderr),
        }
    }

    /// `on_line` gets the kind and the text of each of the script's lines. Others are the login shell's.
    pub async fn run(
        &self,
        script: &str,
        input: &[u8],
        on_line: impl FnMut(&str, &str),
    ) -> Result<SshExit> {
        self.connect(&self.accepted(), script, input, None, on_line).await
    }

    /// `rest` is awaited only if the script prints the line `nodegraft ready`, and is then sent too.
    pub async fn run_in_two_parts(
        &self,
        script: &str,
        input: &[u8],
        rest: impl Future<Output = Option<String>>,
        on_line: impl FnMut(&str, &str),
    ) -> Result<SshExit> {
        self.connect(&self.accepted(), script, input, Some(rest.boxed_local()), on_line).await
    }

    /// What each shell command prints. One that fails gives what it has printed, which is usually nothing.
    pub async fn outputs<const N: usize>(&self, commands: [String; N]) -> Result<[String; N]> {
        let line = |command| {
            format!("echo \"nodegraft output $({{ {command}; }} 2>/dev/null | base64 -w0)\"\n")
        };
        let mut all = Vec::new();
        let on_line = |_: &str, text: &str| {
            let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
            all.push(model::text::decode(&bytes).into_owned());
        };
        let exit = self.run(&commands.map(line).concat(), &[], on_line).await?;
        all.try_into().map_err(|_| self.explain(&exit))
    }

    /// As ssh's configuration has it.
    pub fn host_name(&self) -> &str {
        &self.settings.host_name
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Keeps the keys that a connection has accepted, and gives the one that it has refused.
    fn record_keys(&self, unknown: Vec<HostKey>, accepted: &AcceptedKeys) -> Option<HostKey> {
        let mut kept = self.accepted_keys.borrow_mut();
        for key in unknown {
            if !accepted.includes(&key) {
                return Some(key);
            }
            if !kept.contains(&key) {
                tracing::info!("accepted the new host key of {key}");
                kept.push(key);
            }
        }
        None
    }

    async fn connect(
        &self,
        accepted: &AcceptedKeys,
        script: &str,
        input: &[u8],
        rest: Option<LocalBoxFuture<'_, Option<String>>>,
        mut on_line: impl FnMut(&str, &str),
    ) -> Result<SshExit> {
        let mut command = self.settings.command(&self.target);
        let askpass = Askpass::attach(&mut command, accepted).map_err(no_ssh)?;
        // In batch mode ssh would not show an unknown key. No password is tried all the same.
        command.args([
            "-T",
            "-oBatchMode=no",
            "-oNumberOfPasswordPrompts=0",
            "-oRemoteCommand=none",
            "-oLogLevel=INFO",
        ]);
        command.args([
            "-oClearAllForwardings=yes",
            "-oServerAliveInterval=5",
            "-oServerAliveCountMax=4",
        ]);
        let sudo = if self.settings.user == "root" { "" } else { "sudo -n env LC_ALL=C " };
        command.args(["--", &self.target.host, &format!("{sudo}{RUN_SCRIPT}")]);
        let piped = Stdio::piped;
        let mut child =
            command.stdin(piped()).stdout(piped()).stderr(piped()).spawn().map_err(no_ssh)?;
        let ends = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = ends.ok_or_else(|| no_ssh("it has no pipes"))?;

        let (ready, mut is_ready) = mpsc::channel(1);
        let send = async move {
            stdin.write_all((BASE64_STANDARD.encode(script) + "\n").as_bytes()).await?;
            stdin.write_all(input).await?;
            let Some(rest) = rest else { return Ok(()) };
            if is_ready.recv().await.is_none() {
                return Ok(());
            }
            stdin.write_all(rest.await.unwrap_or_default().as_bytes()).await
        };
        let mut foreign = String::new();
        let listen = async {
            // Once this is dropped, nothing waits for the line any more.
            let ready = ready;
            let mut lines = BufReader::new(stdout.take(MAX_OUTPUT)).split(b'\n');
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = printable(&String::from_utf8_lossy(&line));
                if let Some(ours) = line.strip_prefix("nodegraft ") {
                    let (kind, text) = ours.split_once(' ').unwrap_or((ours, ""));
                    if kind == "ready" {
                        let _ = ready.try_send(());
                    }
                    on_line(kind, text);
                } else if !line.trim().is_empty() {
                    foreign = line;
                }
            }
        };
        let mut errors = Vec::new();
        let mut stderr = stderr.take(MAX_OUTPUT);
        let _ = tokio::join!(send, listen, stderr.read_to_end(&mut errors));
        drop(stderr);
        let status = child.wait().await.map_err(no_ssh)?;
        Ok(SshExit {
            stderr: printable(&String::from_utf8_lossy(&errors)) + &foreign,
            is_connection_error: status.code().is_none_or(|code| code == 255),
            refused_key: self.record_keys(askpass.unknown_keys(), accepted),
        })
    }
}
