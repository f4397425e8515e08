//! Refuses a first join that is bound to fail, before an activation is spent.

use host::packages::Lists;
use model::components::{Inputs, required_packages};
use model::config::{Artifacts, Config};
use model::facts::Facts;
use model::ledger::Ledger;
use model::resource::{Id, Kind};
use model::{Problem, Result, checks, paths, preflight};

use crate::resources::{HostContext, package};

pub const REFUSED: &str = "this machine cannot join";

/// Whether `install`, or a join that was cut off, has brought the node's binaries.
fn is_installed(ledger: &Ledger) -> bool {
    ledger.entries.contains_key(&Id::file(paths::KUBELET))
}

pub fn check_disk_space(facts: &Facts, ledger: &Ledger) -> Result<()> {
    if facts.has_pods || is_installed(ledger) {
        return Ok(());
    }
    checks::disk_space(&facts.space)
}

/// All that the machine itself can tell.
pub fn refusals(facts: &Facts, config: &Config, ledger: &Ledger) -> Result<Vec<Problem>> {
    let survey = host::survey::take(facts, config, is_installed(ledger))?;
    let mut refusals = preflight::refusals(&survey, facts, config);
    refusals.extend(check_disk_space(facts, ledger).err());
    refusals.extend(identity::check_node_name(config, ledger.profile.as_ref()).err());
    if let Some(service_cidr) = config.cluster.service_cidr {
        refusals.extend(preflight::outside_service_cidr(service_cidr, facts).err());
    }
    Ok(refusals)
}

/// Another of the machine's networks, such as one of Docker's, may have no host at a Service's address.
pub fn check_service_cidr(service_cidr: ipnet::IpNet, facts: &Facts) -> Result<()> {
    preflight::outside_service_cidr(service_cidr, facts)?;
    let networks = host::interfaces::networks()?;
    if let Some(overlap) = preflight::service_cidr_overlap(service_cidr, &networks) {
        tracing::warn!("{}", overlap.one_line());
    }
    Ok(())
}

/// Asks the package manager whether it could install what the machine lacks.
pub async fn check_packages(context: &HostContext, inputs: &Inputs, lists: Lists) -> Result<()> {
    let names_bundle = |config: &Config| matches!(config.artifacts, Artifacts::Bundle(_));
    if inputs.config.as_ref().is_some_and(names_bundle)
        || artifacts::bundle::last_index(&context.cache).is_some()
    {
        return Ok(());
    }
    let missing = context.packages.missing(&required_packages(inputs)).await;
    // An install of ours that was cut off has to be finished before the package manager can answer.
    let has_begun = |name: &String| {
        context.ledger.read(|ledger| ledger.entries.contains_key(&Id::new(Kind::Package, name)))
    };
    if missing.is_empty() || missing.iter().any(has_begun) {
        return Ok(());
    }
    if lists == Lists::Own {
        package::preflight(context).await?;
    }
    context.packages.check_installable(&missing, lists).await
}
