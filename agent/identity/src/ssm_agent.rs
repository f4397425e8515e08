//! The SSM provider where AWS's own agent is installed. The agent holds the key, so that Session
//! Manager keeps working, and the node uses the credentials that it shares.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use artifacts::{files, store};
use aws::Credentials;
use aws::ssm::Instance;
use host::ssm_agent::{self, Agent};
use host::units::{self, Unit};
use jiff::Timestamp;
use model::config::Activation;
use model::profile::{AuthMethod, MachineIdentity, Profile};
use model::{Digest, Problem, Result, Secret, paths};
use net::{Http, ProxyConfig};
use serde::{Deserialize, Serialize};

use crate::{aws_profiles, ssm};

const RECORD: &str = "/var/lib/nodegraft/identity/agent.json";
const ROOTS_KEYS: &str = "/root/.aws/credentials";
const FORMAT: u32 = 1;
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(60);

/// Marks the agent's registration as one that nodegraft answers for. Any other is its owner's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Unknown until the agent has registered.
    instance_id: Option<String>,
    /// What the agent had before that.
    replaces: Option<String>,
    pub activation_id: String,
    #[serde(flatten)]
    pub owner: MachineIdentity,
    /// The unit started at boot before nodegraft came.
    was_enabled: bool,
}

impl Record {
    fn load() -> Option<Self> {
        store::load(Path::new(RECORD), FORMAT).ok()?
    }

    pub fn of(instance_id: &str) -> Option<Self> {
        Self::load().filter(|record| match &record.instance_id {
            Some(known) => known == instance_id,
            None => record.replaces.as_deref() != Some(instance_id),
        })
    }

    fn save(&self) -> Result<()> {
        files::make_directory(Path::new(paths::IDENTITY_DIR), 0o700)?;
        store::save(Path::new(RECORD), FORMAT, self)
    }
}

/// The instance that an installed agent is registered as.
pub(crate) fn registered() -> Option<String> {
    Some(Agent::find()?.registration()?.instance_id)
}

fn agent_of(instance_id: &str) -> Result<Agent> {
    let cause = match (Agent::find(), registered()) {
        (Some(agent), Some(id)) if id == instance_id => return Ok(agent),
        (_, Some(id)) => format!("the SSM agent is now registered as {id}"),
        (Some(_), None) => "the SSM agent has lost its registration".into(),
        (None, _) => "the SSM agent is no longer installed".into(),
    };
    Err(Problem::new(
        format!("the SSM identity {instance_id} is gone"),
        cause,
        "Restore the agent and /var/lib/amazon/ssm, or run `nodegraft init --new-identity` with a new activation.",
    ))
}

pub(crate) async fn register(
    agent: Agent,
    region: &str,
    activation: &Activation,
    machine: &MachineIdentity,
    proxy: &ProxyConfig,
) -> Result<String> {
    let code = ssm::code(activation)?;
    let earlier = Record::load();
    let unit = Unit::look_up(agent.unit).await?;
    if !unit.exists() {
        return Err(Problem::new(
            "cannot register through the SSM agent",
            format!("its binary is installed, but {} is missing", agent.unit),
            "Install the agent anew, or remove its binary to let nodegraft register by itself.",
        ));
    }
    let mut record = Record {
        instance_id: None,
        replaces: registered(),
        activation_id: activation.id.clone(),
        owner: machine.clone(),
        was_enabled: earlier.as_ref().map_or(unit.starts_at_boot(), |earlier| earlier.was_enabled),
    };
    keep_roots_keys()?;
    record.save()?;
    let is_clone = earlier.as_ref().is_some_and(|earlier| earlier.owner.differs(machine).is_some());
    let id = match agent.register(region, (&activation.id, &code), proxy).await? {
        Ok(registration) => registration.instance_id,
        Err(output) => {
            match earlier {
                Some(earlier) => earlier.save()?,
                None => files::remove(Path::new(RECORD))?,
            }
            return Err(explain(&output, activation, region));
        }
    };
    tracing::info!("registered with SSM as {id}, through the SSM agent");
    if !is_clone && let Some(old) = &record.replaces {
        tracing::warn!(
            "{old} stays registered; if no other machine uses it, `nodegraft remove --node {old}` on a workstation retires it"
        );
    }
    // A running agent keeps the identity that it started with.
    units::restart(agent.unit, None).await?;
    record.instance_id = Some(id.clone());
    record.save()?;
    units::enable(agent.unit).await?;
    Ok(id)
}

/// A registered agent writes over the default profile.
fn keep_roots_keys() -> Result<()> {
    let bytes = files::read(Path::new(ROOTS_KEYS))?.unwrap_or_default();
    let default = aws_profiles::only(&model::text::decode(&bytes), "default");
    if default.is_empty() || default.contains("aws_session_token") {
        return Ok(());
    }
    let copy = format!("{ROOTS_KEYS}.before-nodegraft.{:.12}", Digest::of(&bytes).as_str());
    tracing::warn!(
        "the SSM agent replaces the default profile in {ROOTS_KEYS}; a copy is in {copy}"
    );
    files::write(Path::new(&copy), 0o600, &bytes)
}

/// The agent exits with one status for every failure, so SSM's error code is looked for in its output.
fn explain(output: &str, activation: &Activation, region: &str) -> Problem {
    let mut words = output.split(|c: char| !c.is_ascii_alphabetic());
    let known = words.find_map(|word| ssm::explain_activation(word, word, activation, region));
    known.unwrap_or_else(|| {
        Problem::new(
            "cannot register through the SSM agent",
            model::text::last_lines(output, 3),
            "Check its route to SSM. Or register it by hand with `amazon-ssm-agent -register`, and run the command again.",
        )
    })
}

/// Goes on with the agent's registration, and finishes one of ours that was cut off.
pub(crate) async fn resume(instance_id: &str) -> Result<()> {
    let agent = agent_of(instance_id)?;
    if let Some(record) = Record::of(instance_id) {
        if record.instance_id.is_none() {
            units::restart(agent.unit, None).await?;
            Record { instance_id: Some(instance_id.into()), ..record }.save()?;
        }
        if !Unit::look_up(agent.unit).await?.starts_at_boot() {
            units::enable(agent.unit).await?;
        }
    }
    units::start_later(agent.unit).await;
    Ok(())
}

/// Binds a registration of ours to this machine.
pub(crate) fn bind(instance_id: &str, machine: &MachineIdentity) -> Result<()> {
    match Record::of(instance_id) {
        Some(record) if record.owner != *machine => {
            Record { owner: machine.clone(), ..record }.save()
        }
        _ => Ok(()),
    }
}

/// Answers from now on for a registration that nodeadm has made.
pub fn take_over(profile: &Profile) -> Result<()> {
    if profile.auth_method != AuthMethod::SsmAgent || Record::of(&profile.node_name).is_some() {
        return Ok(());
    }
    let instance_id = Some(profile.node_name.clone());
    let owner = profile.owner.clone();
    Record { instance_id, replaces: None, activation_id: String::new(), owner, was_enabled: false }
        .save()
}

/// The directory of the credentials file, if it is a link to the agent's, as nodeadm makes it.
pub fn credentials_link() -> Option<PathBuf> {
    let link = Path::new(paths::CREDENTIALS_FILE).parent().filter(|path| path.is_symlink())?;
    let theirs = ssm_agent::sharing().map_or(ROOTS_KEYS.into(), |sharing| sharing.share_file);
    let leads_there = link.canonicalize().ok()? == theirs.parent()?.canonicalize().ok()?;
    if leads_there { Some(link.to_owned()) } else { None }
}

/// With the time at which the agent got them.
fn shared(instance_id: &str) -> Option<(Credentials, Timestamp)> {
    let sharing = ssm_agent::sharing().filter(|sharing| sharing.instance_id == instance_id)?;
    let bytes = std::fs::read(&sharing.share_file).ok()?;
    let text = model::text::decode(&bytes);
    let name = Some(&*sharing.share_profile).filter(|name| !name.is_empty()).unwrap_or("default");
    let profile = aws_profiles::only(&text, name);
    let value = |key: &str| {
        let mut pairs = profile.lines().filter_map(|line| line.split_once('='));
        pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().trim_matches('"'))
    };
    let credentials = Credentials {
        access_key_id: value("aws_access_key_id")?.into(),
        secret_access_key: Secret::new(value("aws_secret_access_key")?),
        session_token: Secret::new(value("aws_session_token")?),
        expires: sharing.credentials_expires_at,
    };
    Some((credentials, sharing.credentials_retrieved_at))
        .filter(|(credentials, _)| credentials.expires > Timestamp::now())
}

/// The agent's latest. It is started if it `may_start`, since nobody else can renew them.
pub(crate) async fn credentials(
    instance_id: &str,
    may_start: bool,
) -> Result<(Credentials, Timestamp)> {
    let agent = agent_of(instance_id)?;
    let began = Instant::now();
    if may_start {
        units::start_later(agent.unit).await;
    }
    let cause = loop {
        if let Some(found) = shared(instance_id) {
            return Ok(found);
        }
        let unit = Unit::look_up(agent.unit).await?;
        if !unit.is_running() && !unit.has_job() {
            break "it is not running".to_owned();
        }
        if began.elapsed() > CREDENTIALS_TIMEOUT {
            break format!("none came in {} s", CREDENTIALS_TIMEOUT.as_secs());
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    Err(Problem::new(
        format!("the SSM agent shares no credentials for {instance_id}"),
        cause,
        format!(
            "See `journalctl -u {}`. It needs its own proxy settings, and Profile.ShareCreds left on. \
             If that instance was deregistered, run `amazon-ssm-agent -register -clear` first.",
            agent.unit
        ),
    ))
}

/// Ends the agent's registration if it is ours, and leaves its unit as it was found.
pub(crate) async fn deregister(http: &Http) -> Result<()> {
    let Some((agent, held)) = Agent::find().and_then(|agent| Some((agent, agent.registration()?)))
    else {
        return Ok(());
    };
    let id = &held.instance_id;
    let Some(record) = Record::of(id) else { return Ok(()) };
    let credentials = async { Ok(credentials(id, true).await?.0) };
    if !ssm::end(Instance { http, region: &held.region, id }, &record.owner, credentials).await? {
        return Ok(());
    }
    units::stop(agent.unit).await?;
    if !record.was_enabled {
        units::disable(agent.unit)?;
    }
    agent.forget_registration().await?;
    if record.was_enabled {
        units::start_later(agent.unit).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Record>("1/ssm-agent.json");
    }
}
