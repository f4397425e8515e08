//! systemd's units: that one runs and does its job, and that it starts at boot.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use host::units::{self, Unit};
use model::components::Desired;
use model::ledger::Prior;
use model::plan::{Action, Change};
use model::resource::{Id, Kind, Observed, Probe, Resource};
use model::{Result, removal};
use tokio::sync::OnceCell;

use super::context::HostContext;
use crate::services::cleanup::warn_on_failure;
use crate::services::probe;

/// A service this young may simply not be up yet.
const START_UP: Duration = Duration::from_secs(20);

/// The desired units, about which systemd is asked in one call.
pub(super) struct Listing {
    names: BTreeSet<String>,
    units: OnceCell<Result<BTreeMap<String, Unit>>>,
}

impl Listing {
    pub fn of(desired: &Desired) -> Self {
        let ids = desired.resources.iter().map(Resource::id);
        let of_units = ids.filter(|id| matches!(id.kind, Kind::Unit | Kind::Autostart));
        Self { names: of_units.map(|id| id.name).collect(), units: OnceCell::new() }
    }

    async fn get(&self, name: &str) -> Result<Option<&Unit>> {
        let look_up = async || {
            let names: Vec<&str> = self.names.iter().map(String::as_str).collect();
            Ok(self.names.iter().cloned().zip(Unit::look_up_all(&names).await?).collect())
        };
        match self.units.get_or_init(look_up).await {
            Ok(units) => Ok(units.get(name)),
            Err(problem) => Err(problem.clone()),
        }
    }

    pub async fn observe_autostart(&self, name: &str) -> Result<Observed> {
        Ok(Observed::present_if(self.get(name).await?.is_some_and(Unit::starts_at_boot)))
    }

    /// A unit counts as running only if it passes its health check, at the first or second try.
    pub async fn observe(
        &self,
        context: &HostContext,
        name: &str,
        probe: Option<&Probe>,
    ) -> Result<Observed> {
        let Some(unit) = self.get(name).await? else { return Ok(Observed::Absent) };
        if unit.has_job() || !unit.is_running() {
            return Ok(Observed::present_if(unit.has_job()));
        }
        let Some(probe) = probe else { return Ok(Observed::Present) };
        if unit.running_for() > START_UP && probe::check(probe, &context.local).await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if let Err(answer) = probe::check(probe, &context.local).await {
                let sign = format!("hung, it fails its health check: {answer}");
                return Ok(Observed::Unhealthy(sign));
            }
        }
        let snapshot = context.access.as_ref().map(|access| &access.snapshot);
        Ok(match probe::lack_in_cluster(probe, snapshot, unit.running_for()) {
            Some(sign) => Observed::Unhealthy(sign.into()),
            None => Observed::Present,
        })
    }
}

pub(super) async fn apply(
    context: &HostContext,
    change: &Change,
    resource: &Resource,
    name: &str,
    file: Option<&str>,
) -> Result<bool> {
    if resource.is_daemon && context.in_daemon {
        // The restart stays owed until the daemon has finished what it is doing.
        units::load(name, file).await?;
        return Ok(false);
    }
    // The plan foresees a restart when a file may change. Only one that did owes it.
    let is_owed = context.ledger.read(|ledger| ledger.restarts_owed.contains(name));
    let is_unhealthy = change.action == Action::Restart && !change.follows;
    let is_running = Unit::look_up(name).await?.is_running();
    if is_running && !is_owed && !is_unhealthy {
        return Ok(false);
    }
    context.claim(resource, if is_running { Prior::Running } else { Prior::Absent }).await?;
    if is_unhealthy {
        units::kill(name).await;
    }
    units::restart(name, file).await?;
    if let Some(probe) = &resource.probe {
        probe::until_serving(probe).await?;
    }
    context.ledger.update(|ledger| ledger.restarts_owed.retain(|owed| owed != name)).await?;
    Ok(true)
}

/// Fails if a service that does not tell systemd when it is up exits at its start.
pub(super) async fn verify(resource: &Resource) -> Result<()> {
    match &resource.probe {
        Some(probe) => probe::comes_up(probe).await,
        None => Ok(()),
    }
}

pub(super) async fn revert(id: &Id, prior: &Prior) -> Result<()> {
    if removal::resumes(id, prior) {
        units::reload().await?;
        if Unit::look_up(&id.name).await?.exists() {
            warn_on_failure(units::restart(&id.name, None).await);
            return Ok(());
        }
    }
    units::stop(&id.name).await
}

pub(super) async fn apply_autostart(
    context: &HostContext,
    resource: &Resource,
    name: &str,
) -> Result<bool> {
    // A package may have enabled its unit in this reconcile.
    if Unit::look_up(name).await?.starts_at_boot() {
        return Ok(false);
    }
    context.claim(resource, Prior::Absent).await?;
    units::enable(name).await?;
    Ok(true)
}

pub(super) fn revert_autostart(name: &str) -> Result<()> {
    units::disable(name)
}
