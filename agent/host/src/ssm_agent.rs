//! AWS's own SSM agent, where it is installed: its binary, its unit and its files.

use std::path::{Path, PathBuf};

use artifacts::files;
use jiff::Timestamp;
use model::{Result, Secret};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::process::Command;
use crate::system_files;

const STATE: &str = "/var/lib/amazon/ssm";
const REGISTRATION: &str = "registration";
const RUNTIME_CONFIG: &str = "runtimeconfig/identity_config.json";
/// The agent replaces its key before it knows whether a registration succeeds.
const IDENTITY: [&str; 4] = [
    REGISTRATION,
    "Vault/Manifest",
    "Vault/Store/RegistrationKey",
    "Vault/Store/InstanceFingerprint",
];

#[derive(Clone, Copy)]
pub struct Agent {
    binary: &'static str,
    pub unit: &'static str,
}

const INSTALLS: [Agent; 2] = [
    Agent { binary: "/usr/bin/amazon-ssm-agent", unit: "amazon-ssm-agent.service" },
    Agent {
        binary: "/snap/amazon-ssm-agent/current/amazon-ssm-agent",
        unit: "snap.amazon-ssm-agent.amazon-ssm-agent.service",
    },
];

#[derive(Deserialize)]
pub struct Registration {
    #[serde(rename = "ManagedInstanceID")]
    pub instance_id: String,
    #[serde(rename = "Region")]
    pub region: String,
}

/// Where the running agent has put its credentials.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Sharing {
    pub instance_id: String,
    pub share_file: PathBuf,
    pub share_profile: String,
    pub credentials_retrieved_at: Timestamp,
    pub credentials_expires_at: Timestamp,
}

fn state_path(name: &str) -> PathBuf {
    Path::new(STATE).join(name)
}

fn state<T: DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_slice(&std::fs::read(state_path(name)).ok()?).ok()
}

pub fn sharing() -> Option<Sharing> {
    state(RUNTIME_CONFIG)
}

/// What the agent has last started as.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LastIdentity {
    instance_id: String,
}

/// According to the firmware, on Nitro and on Xen. The metadata service is not asked.
fn is_on_ec2() -> bool {
    system_files::text("/sys/class/dmi/id/sys_vendor").eq_ignore_ascii_case("Amazon EC2")
        || system_files::text("/sys/hypervisor/version/extra").ends_with(".amazon")
}

impl Agent {
    pub fn find() -> Option<Self> {
        INSTALLS.into_iter().find(|agent| Path::new(agent.binary).is_file())
    }

    pub fn registration(self) -> Option<Registration> {
        state::<Registration>(REGISTRATION).filter(|saved| saved.instance_id.starts_with("mi-"))
    }

    /// Whether it answers under an EC2 instance's ID, or will once it starts. A hybrid registration
    /// would replace that identity.
    pub fn has_instance_identity(self) -> bool {
        let last = state::<LastIdentity>(RUNTIME_CONFIG);
        self.registration().is_none()
            && (is_on_ec2() || last.is_some_and(|last| last.instance_id.starts_with("i-")))
    }

    /// The inner error is the agent's output. After a failure its files are as they were.
    pub async fn register(
        self,
        region: &str,
        (id, code): (&str, &Secret),
        proxy: &net::ProxyConfig,
    ) -> Result<Result<Registration, String>> {
        let kept = IDENTITY.map(state_path).into_iter().map(|path| Ok((files::read(&path)?, path)));
        let kept: Vec<_> = kept.collect::<Result<_>>()?;
        let deepest = state_path("Vault/Store");
        let made: Vec<_> = deepest.ancestors().filter(|folder| !folder.exists()).collect();
        let command = Command::new(self.binary, ["-register", "-y", "-region", region, "-id", id]);
        let message = match command.proxied(proxy).secret_flag("-code", code).output().await {
            Ok(output) => match self.registration() {
                Some(registration) if output.succeeded => return Ok(Ok(registration)),
                _ => format!("{}\n{}", output.stderr, output.stdout),
            },
            Err(problem) => problem.cause,
        };
        for (bytes, path) in kept {
            match bytes {
                Some(bytes) => files::rewrite(&path, &bytes)?,
                None => files::remove(&path)?,
            }
        }
        for folder in made {
            // One that holds anything else stays.
            let _ = std::fs::remove_dir(folder);
        }
        Ok(Err(message.replace(code.expose(), "[hidden]")))
    }

    pub async fn forget_registration(self) -> Result<()> {
        let command = Command::new(self.binary, ["-register", "-clear"]);
        command.run("cannot clear the SSM agent's registration", "Run the command again.").await?;
        files::remove(&state_path(REGISTRATION))
    }
}
