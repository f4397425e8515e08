//! The step of `init` that gives the machine a name.

use host::ssm_agent::Agent;
use model::config::{Activation, Config, Provider};
use model::facts::Facts;
use model::profile::{AuthMethod, Profile};
use model::{Problem, Result, checks};
use net::Http;

use crate::choice::{self, AgentState, Intent, Registered, Wanted};
use crate::node_identity::{Identity, saved_profile};
use crate::ssm::{self, Registration};
use crate::ssm_agent::{self, Record};

/// The identity that `init` would use, or `None` if it would register first. It changes nothing.
/// `recorded` is the profile in the ledger, which is written before its file.
pub fn establish_dry_run(
    http: &Http,
    config: &Config,
    facts: &Facts,
    recorded: Option<&Profile>,
    intent: Intent,
) -> Result<Option<Identity>> {
    let (name, method) = decide(config, facts, recorded, intent)?;
    Ok(name.map(|name| provisional(http, config, name, method, false)))
}

/// The name is `None` if the machine has to register for one.
fn decide(
    config: &Config,
    facts: &Facts,
    recorded: Option<&Profile>,
    intent: Intent,
) -> Result<(Option<String>, AuthMethod)> {
    let machine = host::detect::machine_identity();
    let latest = Registration::latest();
    let joined = match recorded {
        Some(profile) => Some(profile.clone()),
        None => saved_profile()?,
    };
    // With no profile to name it, the lost one may be this machine's identity.
    if joined.is_none() && intent != Intent::New {
        Registration::check_none_is_lost()?;
    }
    let kept = if intent == Intent::New { None } else { joined.as_ref() };
    let own_name = bootstrap_name(config, kept)?;
    let held = ssm_agent::registered();
    let record = held.as_deref().and_then(Record::of);
    let agent = match Agent::find() {
        None => AgentState::Absent,
        Some(agent) if agent.has_instance_identity() => AgentState::Ec2Instance,
        Some(_) if held.is_some() && record.is_none() => AgentState::Foreign,
        Some(_) => AgentState::Free,
    };
    let uses_agent = choice::uses_agent(intent, joined.as_ref(), latest.is_some(), agent);
    let (wanted, method) = match &config.provider {
        Provider::Token(_) => (Wanted::Named(&own_name), AuthMethod::Certificate),
        Provider::RolesAnywhere { settings, .. } => {
            (Wanted::Named(&settings.node_name), AuthMethod::RolesAnywhere(settings.clone()))
        }
        Provider::Ssm(activation) if uses_agent => {
            let registered = held.as_deref().map(|name| Registered {
                name,
                owner: record.as_ref().map_or(&machine, |record| &record.owner),
                same_activation: record
                    .as_ref()
                    .is_some_and(|record| record.activation_id == activation.id),
            });
            (Wanted::Ssm(registered), AuthMethod::SsmAgent)
        }
        Provider::Ssm(activation) => {
            let registered = latest.as_ref().map(|latest| Registered {
                name: &latest.instance_id,
                owner: &latest.owner,
                same_activation: latest.activation_id == activation.id,
            });
            (Wanted::Ssm(registered), AuthMethod::Ssm)
        }
    };
    let name = choice::choose(intent, &wanted, joined.as_ref(), &machine)?;
    match &joined {
        Some(joined) => checks::same_cluster(joined, config)?,
        None if intent == Intent::New => {}
        None => checks::not_a_foreign_node(facts, config, name)?,
    }
    Ok((name.map(Into::into), method))
}

/// Without one in the configuration, a node keeps its name whatever becomes of the host's.
fn bootstrap_name(config: &Config, joined: Option<&Profile>) -> Result<String> {
    let Some(bootstrap) = config.provider.bootstrap() else { return Ok(String::new()) };
    let joined = joined.filter(|profile| profile.auth_method == AuthMethod::Certificate);
    let name = bootstrap.node_name.clone().or(joined.map(|profile| profile.node_name.clone()));
    let name = name.unwrap_or_else(|| host::detect::description().hostname.to_lowercase());
    if !model::names::is_dns_name(&name) || name.starts_with("localhost") {
        return Err(Problem::new(
            "cannot name this node",
            format!("the host name is {name:?}"),
            "Give --node-name, or set spec.hybrid.bootstrapToken.nodeName.",
        ));
    }
    Ok(name)
}

/// Refuses a name under which kubelet could not register. SSM's names always do.
pub fn check_node_name(config: &Config, joined: Option<&Profile>) -> Result<()> {
    match &config.provider {
        Provider::Ssm(_) => Ok(()),
        Provider::RolesAnywhere { settings, .. } => checks::node_name_fits(&settings.node_name),
        Provider::Token(_) => checks::node_name_fits(&bootstrap_name(config, joined)?),
    }
}

/// A machine that was a node, and has lost its SSM key, would come back as another node. Only a
/// person may decide on that.
pub fn keeps_name(config: &Config, facts: &Facts) -> Result<()> {
    match (&config.provider, &facts.provider_id) {
        (Provider::Ssm(_), Some(was))
            if Registration::latest().is_none() && ssm_agent::registered().is_none() =>
        {
            Err(Problem::new(
                "this machine was a node, and has no SSM key",
                format!(
                    "kubelet's settings name {was}, and a new registration would make it another node"
                ),
                "Restore /var/lib/nodegraft from a backup, or run `nodegraft init --new-identity`.",
            ))
        }
        _ => Ok(()),
    }
}

/// Registers if the machine has no name yet. The identity stays provisional: only the plan saves its
/// profile, once the cluster has accepted it.
pub async fn establish(
    http: &Http,
    config: &Config,
    facts: &Facts,
    recorded: Option<&Profile>,
    intent: Intent,
) -> Result<Identity> {
    let (known, method) = decide(config, facts, recorded, intent)?;
    let uses_agent = method == AuthMethod::SsmAgent;
    let is_new = known.is_none();
    let name = match (&config.provider, known) {
        (Provider::Ssm(activation), None) => register(http, config, activation, uses_agent).await?,
        (Provider::Ssm(_), Some(name)) if uses_agent => {
            ssm_agent::resume(&name).await?;
            name
        }
        (_, name) => name.unwrap_or_default(),
    };
    Ok(provisional(http, config, name, method, is_new))
}

async fn register(
    http: &Http,
    config: &Config,
    activation: &Activation,
    uses_agent: bool,
) -> Result<String> {
    let region = &config.cluster.region;
    let machine = &host::detect::machine_identity();
    match Agent::find() {
        Some(agent) if uses_agent => {
            return ssm_agent::register(agent, region, activation, machine, http.proxy()).await;
        }
        Some(agent) if agent.has_instance_identity() => {
            tracing::info!("the SSM agent belongs to this EC2 instance, and is left alone");
        }
        _ => {}
    }
    ssm::register(http, region, activation, machine).await
}

/// Makes an SSM registration this machine's own, and so one that its `uninstall` ends. That waits
/// until it is known that no other machine runs under the name.
pub async fn bind_to_machine(identity: &Identity, config: &Config) -> Result<()> {
    let Profile { node_name, owner, auth_method: method, .. } = identity.profile();
    match (&config.provider, method) {
        (Provider::Ssm(activation), AuthMethod::Ssm) => {
            ssm::reuse(node_name, activation, owner).await
        }
        (Provider::Ssm(_), AuthMethod::SsmAgent) => ssm_agent::bind(node_name, owner),
        _ => Ok(()),
    }
}

fn provisional(
    http: &Http,
    config: &Config,
    node_name: String,
    method: AuthMethod,
    is_new: bool,
) -> Identity {
    let profile = Profile {
        format: Profile::FORMAT,
        node_name,
        cluster: config.cluster.name.clone(),
        region: config.cluster.region.clone(),
        owner: host::detect::machine_identity(),
        credentials_file: config.credentials_file,
        auth_method: method,
    };
    Identity::provisional(profile, http, is_new)
}
