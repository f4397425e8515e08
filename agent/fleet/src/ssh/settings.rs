//! What the user's ssh and its configuration make of a target.

use std::io::Write;
use std::process::{Output, Stdio};
use std::time::Duration;

use model::{Minor, Problem, Result};
use tokio::process::Command;

use super::target::Target;

/// ssh takes the first value that it finds, so ours count only where the user has none.
const DEFAULTS: &str = "Include ~/.ssh/config\nInclude /etc/ssh/ssh_config\nMatch final all\n  User root\n  \
    ConnectTimeout 15\n";

pub struct SshSettings {
    pub user: String,
    pub host_name: String,
    pub port: String,
    /// Its name in known_hosts.
    pub known_as: String,
    /// The user's configuration forbids ssh to ask about unknown host keys.
    pub refuses_new_keys: bool,
    /// The settings that [`DEFAULTS`] may have given, as flags.
    options: Vec<String>,
    /// ssh is older than `SSH_ASKPASS_REQUIRE`.
    prefers_terminal: bool,
}

impl SshSettings {
    pub async fn read(target: &Target) -> Result<Self> {
        let mut defaults = tempfile::NamedTempFile::new().map_err(no_ssh)?;
        defaults.write_all(DEFAULTS.as_bytes()).map_err(no_ssh)?;
        let mut command = with_target(target, Command::new("ssh"));
        command.arg("-GF").arg(defaults.path()).args(["--", &target.host]);
        let output = local_output(&mut command).await?;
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
            known_as: get("hostkeyalias").map_or(plain, Into::into),
            options: kept.iter().filter_map(|key| Some(format!("-o{key}={}", get(key)?))).collect(),
            refuses_new_keys: get("stricthostkeychecking") == Some("true"),
            prefers_terminal: prefers_terminal().await?,
            user,
            host_name,
            port,
        })
    }

    /// An ssh that takes its answers from `SSH_ASKPASS`. The caller adds the host.
    pub fn command(&self, target: &Target) -> Command {
        let ssh = if self.prefers_terminal { ssh_without_terminal() } else { Command::new("ssh") };
        let mut command = with_target(target, ssh);
        command.args(&self.options);
        command
    }
}

pub fn no_ssh(error: impl ToString) -> Problem {
    Problem::new(
        "cannot run ssh",
        error.to_string(),
        "Install OpenSSH's client, and check ~/.ssh/config.",
    )
}

/// For a call that opens no connection. A `Match exec` in the user's configuration can still hang.
async fn local_output(command: &mut Command) -> Result<Output> {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let finished = tokio::time::timeout(Duration::from_secs(120), output).await;
    finished.map_err(|_| no_ssh("it has not read its configuration in 120 s"))?.map_err(no_ssh)
}

/// Before 8.4, OpenSSH prompts on the terminal whenever it has one.
async fn prefers_terminal() -> Result<bool> {
    let output = local_output(Command::new("ssh").arg("-V")).await?;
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

fn with_target(target: &Target, mut command: Command) -> Command {
    command.args(target.user.iter().flat_map(|user| ["-l", user]));
    command.args(target.port.map(|port| format!("-p{port}")));
    if let Some(key) = &target.key {
        command.args(["-oIdentitiesOnly=yes", "-i"]).arg(key);
    }
    command.kill_on_drop(true);
    command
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
