//! The step of `init` that gives the machine a name.

use host::net::Http;
use model::config::{Config, Provider};
use model::facts::Facts;
use model::profile::{Login, Profile};
use model::{Result, checks};

use crate::choice::{self, Intent, Registered, Wanted};
use crate::ssm::{self, Registration};
use crate::{Identity, saved_profile};

/// The identity that `init` would use, or `None` if it would register first. It changes nothing.
pub fn foresee(
    http: &Http,
    config: &Config,
    facts: &Facts,
    intent: Intent,
) -> Result<Option<Identity>> {
    let machine_id = &facts.machine_id;
    let (latest, joined) = (Registration::latest()?, saved_profile()?);
    let wanted = match &config.provider {
        Provider::RolesAnywhere { settings, .. } => Wanted::Named(&settings.node_name),
        Provider::Ssm(activation) => Wanted::Ssm(latest.as_ref().map(|latest| Registered {
            name: &latest.instance_id,
            machine_id: &latest.machine_id,
            same_activation: latest.activation_id == activation.id,
        })),
    };
    let name = choice::choose(intent, &wanted, joined.as_ref(), machine_id)?;
    match &joined {
        Some(joined) => checks::same_cluster(joined, config)?,
        None if intent == Intent::New => {}
        None => checks::nobody_elses_node(facts, config, name)?,
    }
    Ok(name.map(|name| Identity::on_trial(profile(config, name, machine_id), http)))
}

/// Registers if the machine has no name yet. The identity stays on trial: only the plan saves its
/// profile, once the cluster has accepted it.
pub async fn establish(
    http: &Http,
    config: &Config,
    facts: &Facts,
    intent: Intent,
) -> Result<Identity> {
    let (known, machine_id) = (foresee(http, config, facts, intent)?, &facts.machine_id);
    let name = match (&config.provider, known) {
        (Provider::RolesAnywhere { settings, .. }, _) => settings.node_name.clone(),
        (Provider::Ssm(activation), Some(known)) => {
            ssm::reuse(&known.profile.node_name, activation, machine_id).await?;
            return Ok(known);
        }
        (Provider::Ssm(activation), None) => {
            ssm::register(http, &config.cluster.region, activation, machine_id).await?
        }
    };
    Ok(Identity::on_trial(profile(config, &name, machine_id), http))
}

fn profile(config: &Config, node_name: &str, machine_id: &str) -> Profile {
    Profile {
        format: Profile::FORMAT,
        node_name: node_name.to_owned(),
        cluster: config.cluster.name.clone(),
        region: config.cluster.region.clone(),
        machine_id: machine_id.to_owned(),
        credentials_file: config.credentials_file,
        login: match &config.provider {
            Provider::Ssm(_) => Login::Ssm,
            Provider::RolesAnywhere { settings, .. } => Login::RolesAnywhere(settings.clone()),
        },
    }
}
