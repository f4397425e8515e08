//! The way to one machine. Every connection runs one script as root, which arrives on standard input,
//! so no text of the user's and no secret is ever in a command line.

use std::cell::RefCell;
use std::io::Write;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use model::os::Arch;
use model::{Minor, Problem, Result};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::askpass::{Accepted, Askpass};
use super::host_key::HostKey;
use super::{Target, trouble};

/// The login shell may be any, so this has nothing but one pair of single quotes.
const RUN_SCRIPT: &str = r#"sh -c 'read -r script; eval "$(printf %s "$script" | base64 -d)"'"#;
/// ssh takes the first value that it finds, so ours count only where the user has none.
const DEFAULTS: &str = "Include ~/.ssh/config\nInclude /etc/ssh/ssh_config\nMatch final all\n  User root\n  \
    ConnectTimeout 15\n";
const MAX_OUTPUT: u64 = 16 << 20;

pub struct Session {
    pub target: Target,
    pub user: String,
    pub host_name: String,
    pub port: String,
    /// Its name in known_hosts.
    pub known_as: String,
    /// The user's configuration forbids ssh to ask about unknown host keys.
    pub refuses_new_keys: bool,
    options: Vec<String>,
    /// ssh is older than `SSH_ASKPASS_REQUIRE`.
    prefers_terminal: bool,
    /// They hold for later connections even where `known_hosts` cannot be written.
    accepted_keys: RefCell<Vec<HostKey>>,
}

pub struct Hangup {
    /// What ssh, sudo and the script wrote to standard error, then the login shell's last line.
    pub said: String,
    /// ssh itself failed, as against the script.
    pub of_link: bool,
    /// The unknown host key at which the connection stopped.
    refused_key: Option<HostKey>,
}

fn no_ssh(error: impl ToString) -> Problem {
    Problem::new(
        "cannot run ssh",
        error.to_string(),
        "Install OpenSSH's client, and check ~/.ssh/config.",
    )
}

/// Before 8.4, OpenSSH prompts on the terminal whenever it has one.
async fn prefers_terminal() -> Result<bool> {
    let output =
        Command::new("ssh").arg("-V").stdin(Stdio::null()).output().await.map_err(no_ssh)?;
    let version = openssh_version(&String::from_utf8_lossy(&output.stderr));
    Ok(version.is_some_and(|version| version < Minor(8, 4)))
}

fn openssh_version(banner: &str) -> Option<Minor> {
    let mut numbers = banner.strip_prefix("OpenSSH_")?.split(|c: char| !c.is_ascii_digit());
    Some(Minor(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Such an ssh uses `SSH_ASKPASS` only in a session with no terminal, and with `DISPLAY` set.
fn ssh_without_terminal() -> Command {
    let mut command = Command::new("setsid");
    command.args(["ssh", "-oForwardX11=no"]);
    command.env("DISPLAY", std::env::var_os("DISPLAY").unwrap_or_else(|| "none".into()));
    command
}

fn aimed_at(target: &Target, mut command: Command) -> Command {
    command.args(target.user.iter().flat_map(|user| ["-l", user]));
    command.args(target.port.map(|port| format!("-p{port}")));
    if let Some(key) = &target.key {
        command.args(["-oIdentitiesOnly=yes", "-i"]).arg(key);
    }
    command.kill_on_drop(true);
    command
}

impl Session {
    /// Only reads ssh's configuration.
    pub async fn prepare(target: &Target) -> Result<Self> {
        let mut defaults = tempfile::NamedTempFile::new().map_err(no_ssh)?;
        defaults.write_all(DEFAULTS.as_bytes()).map_err(no_ssh)?;
        let mut command = aimed_at(target, Command::new("ssh"));
        command.arg("-GF").arg(defaults.path()).args(["--", &target.host]).stdin(Stdio::null());
        let output = command.output().await.map_err(no_ssh)?;
        if !output.status.success() {
            return Err(no_ssh(String::from_utf8_lossy(&output.stderr).trim()));
        }
        let settings = String::from_utf8_lossy(&output.stdout);
        let get = |key| settings.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        let [user, host_name, port] =
            ["user", "hostname", "port"].map(|key| get(key).unwrap_or_default().to_owned());
        let kept = ["user", "connecttimeout"];
        let plain = if port == "22" { host_name.clone() } else { format!("[{host_name}]:{port}") };
        Ok(Self {
            target: target.clone(),
            known_as: get("hostkeyalias").map_or(plain, Into::into),
            options: kept.iter().filter_map(|key| Some(format!("-o{key}={}", get(key)?))).collect(),
            refuses_new_keys: get("stricthostkeychecking") == Some("true"),
            prefers_terminal: prefers_terminal().await?,
            accepted_keys: RefCell::default(),
            user,
            host_name,
            port,
        })
    }

    /// Logs in, and so also shows that root's rights can be had. Only here is an unknown host key
    /// accepted, so nothing secret has been sent before.
    pub async fn architecture(&self) -> Result<Arch> {
        let script = r#"echo "nodegraft machine $(uname -m)""#;
        loop {
            let mut machine = None;
            let hear = |_: &str, text: &str| machine = Some(text.to_owned());
            let accepted =
                if self.target.accept_new_host_keys { Accepted::Any } else { self.accepted() };
            let hangup = self.connect(&accepted, script, &[], hear).await?;
            if let Some(key) = hangup.refused_key {
                key.confirm(&self.target.name).await?;
                self.accepted_keys.borrow_mut().push(key);
                continue;
            }
            return Arch::identify(&machine.ok_or_else(|| self.explain(&hangup))?);
        }
    }

    fn accepted(&self) -> Accepted {
        Accepted::Only(self.accepted_keys.borrow().clone())
    }

    pub fn explain(&self, hangup: &Hangup) -> Problem {
        match &hangup.refused_key {
            Some(key) => key.unknown(&self.target.name),
            None => trouble::explain(self, &hangup.said),
        }
    }

    /// `hear` gets the kind and the text of each of the script's lines. Others are the login shell's.
    pub async fn run(
        &self,
        script: &str,
        input: &[u8],
        hear: impl FnMut(&str, &str),
    ) -> Result<Hangup> {
        self.connect(&self.accepted(), script, input, hear).await
    }

    /// Keeps the keys that a connection has accepted, and gives the one that it has refused.
    fn record_keys(&self, unknown: Vec<HostKey>, accepted: &Accepted) -> Option<HostKey> {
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
        accepted: &Accepted,
        script: &str,
        input: &[u8],
        mut hear: impl FnMut(&str, &str),
    ) -> Result<Hangup> {
        let ssh = if self.prefers_terminal { ssh_without_terminal() } else { Command::new("ssh") };
        let mut command = aimed_at(&self.target, ssh);
        let askpass = Askpass::attach(&mut command, accepted).map_err(no_ssh)?;
        // In batch mode ssh would not show an unknown key. No password is tried all the same.
        command.args(&self.options).args([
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
        let sudo = if self.user == "root" { "" } else { "sudo -n env LC_ALL=C " };
        command.args(["--", &self.target.host, &format!("{sudo}{RUN_SCRIPT}")]);
        let piped = Stdio::piped;
        let mut child =
            command.stdin(piped()).stdout(piped()).stderr(piped()).spawn().map_err(no_ssh)?;
        let ends = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut stdin, stdout), stderr) = ends.ok_or_else(|| no_ssh("it has no pipes"))?;

        let send = async move {
            stdin.write_all((BASE64_STANDARD.encode(script) + "\n").as_bytes()).await?;
            stdin.write_all(input).await
        };
        let mut foreign = String::new();
        let listen = async {
            let mut lines = BufReader::new(stdout.take(MAX_OUTPUT)).split(b'\n');
            while let Ok(Some(line)) = lines.next_segment().await {
                // A machine must not drive the workstation's terminal.
                let line = String::from_utf8_lossy(&line).replace(char::is_control, "");
                if let Some(ours) = line.strip_prefix("nodegraft ") {
                    let (kind, text) = ours.split_once(' ').unwrap_or((ours, ""));
                    hear(kind, text);
                } else if !line.trim().is_empty() {
                    foreign = line;
                }
            }
        };
        let (mut said, mut stderr) = (Vec::new(), stderr.take(MAX_OUTPUT));
        let _ = tokio::join!(send, listen, stderr.read_to_end(&mut said));
        drop(stderr);
        let status = child.wait().await.map_err(no_ssh)?;
        let said =
            String::from_utf8_lossy(&said).replace(|c: char| c.is_control() && c != '\n', "");
        Ok(Hangup {
            said: said + &foreign,
            of_link: status.code().is_none_or(|code| code == 255),
            refused_key: self.record_keys(askpass.unknown_keys(), accepted),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read_from_sshs_banner() {
        assert_eq!(openssh_version("OpenSSH_8.0p1, OpenSSL 1.1.1k"), Some(Minor(8, 0)));
        assert_eq!(openssh_version("OpenSSH_10.2p1 Debian-2"), Some(Minor(10, 2)));
        assert_eq!(openssh_version("Dropbear v2022.83"), None);
    }
}
