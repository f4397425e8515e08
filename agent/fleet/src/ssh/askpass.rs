//! Answers ssh's prompts, as the command that `SSH_ASKPASS` names.
//!
//! The ssh that reaches a jump host gets none of our options, but it inherits the environment, so
//! this is the one place where every unknown host key on the route shows up. The helper never waits for
//! a person, because connections time out meanwhile. It refuses a key that is not accepted yet and
//! records it, and the caller asks and connects again.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::host_key::HostKey;

/// The file to which the helper appends each unknown key, as a line of JSON.
const LOG_VARIABLE: &str = "NODEGRAFT_ASKPASS_LOG";
/// An [`AcceptedKeys`], as JSON.
const ACCEPTED_VARIABLE: &str = "NODEGRAFT_ASKPASS_ACCEPTED";

/// The unknown host keys that a connection may go on with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum AcceptedKeys {
    Any,
    Only(Vec<HostKey>),
}

impl AcceptedKeys {
    pub fn includes(&self, key: &HostKey) -> bool {
        match self {
            Self::Any => true,
            Self::Only(keys) => keys.contains(key),
        }
    }
}

/// Our end of the helper, for one connection.
pub struct Askpass {
    log: NamedTempFile,
}

impl Askpass {
    pub fn attach(ssh: &mut Command, accepted: &AcceptedKeys) -> io::Result<Self> {
        let log = NamedTempFile::new()?;
        ssh.env("SSH_ASKPASS", env::current_exe()?)
            .env("SSH_ASKPASS_REQUIRE", "force")
            .env(LOG_VARIABLE, log.path())
            .env(ACCEPTED_VARIABLE, serde_json::to_string(accepted)?);
        Ok(Self { log })
    }

    /// The keys that ssh has asked about, a jump host's first.
    pub fn unknown_keys(&self) -> Vec<HostKey> {
        let log = std::fs::read_to_string(self.log.path()).unwrap_or_default();
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}

/// Answers the prompt and gives the exit code, if ssh has started this process as its helper.
/// Prompts for a password or a passphrase are refused.
pub fn answer_if_called() -> Option<ExitCode> {
    let log = env::var_os(LOG_VARIABLE)?;
    let accepted: AcceptedKeys = serde_json::from_str(&env::var(ACCEPTED_VARIABLE).ok()?).ok()?;
    let prompt = env::args_os().nth(1)?.to_string_lossy().into_owned();
    // A ProxyCommand inherits the variables too, and may run `nodegraft credentials`.
    if !prompt.contains(' ') {
        return None;
    }
    let Some(key) = HostKey::from_prompt(&prompt) else {
        return Some(ExitCode::FAILURE);
    };
    let answer = || -> io::Result<()> {
        let mut log = OpenOptions::new().append(true).open(&log)?;
        writeln!(log, "{}", serde_json::to_string(&key)?)?;
        writeln!(io::stdout(), "{}", if accepted.includes(&key) { "yes" } else { "no" })
    };
    Some(if answer().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
