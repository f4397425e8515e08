//! `debug`: runs every health check and the self-test, and changes no setting.

use host::detect;
use model::config::Config;
use model::health::{Check, Finding, Health, State};
use model::ledger::Ledger;
use model::self_test::Part;
use model::{Problem, Result};

use super::platform::Linux;
use crate::discover::Mode;
use crate::health::self_test::{self, Subject};
use crate::health::{DebugContext, checks};
use crate::ops::Platform;
use crate::ops::repair::{self, Caller};
use crate::state::{StateDir, not_joined, saved_config};

pub struct Diagnosis {
    pub checks: Vec<Check>,
    pub health: Health,
}

/// Without a `config`, the one on the machine is checked.
pub async fn diagnose(config: Option<Config>, platform: &Linux) -> Result<Diagnosis> {
    let ledger = platform.state().ledger()?;
    let config = match config {
        Some(given) => given,
        None => config_on_machine(platform.state(), &ledger)?,
    };
    let mut proxy = host::proxy::configured(config.proxy.as_ref());
    if let Some(cluster) = &ledger.cluster {
        proxy = proxy.bypassing(&cluster.connection, &[]);
    }
    let context =
        DebugContext::new(config, detect::facts(None).await?, ledger, net::Http::public(&proxy)?);
    let (probed, report, tested) = tokio::join!(
        checks::probe(&context),
        Box::pin(repair::run(platform, &Caller::ReadOnly)),
        Box::pin(run_self_test(platform, &context.ledger)),
    );
    let mut health = report.health;
    health.problems.extend(tested.as_ref().err().cloned());
    for fresh in tested.into_iter().flatten() {
        health.checked.retain(|saved| saved.check != fresh.check);
        health.checked.push(fresh);
    }
    let health = health.judged();
    Ok(Diagnosis { checks: checks::debug_lines(&health, probed), health })
}

/// The repair beside it says why a node cannot be loaded.
async fn run_self_test(platform: &Linux, ledger: &Ledger) -> Result<Vec<Finding>> {
    let state = platform.state();
    if State::of(ledger) != State::Joined || state.retirement().is_some() {
        return Ok(Vec::new());
    }
    let without_node = Some(Ok(None));
    let Ok(node) = platform.load_saved(state.open_ledger()?, without_node, Mode::DryRun).await
    else {
        return Ok(Vec::new());
    };
    match Subject::of(&node.inputs, &node.backend.access()?.api).await {
        Some(subject) => self_test::run(&subject, &Part::ALL).await,
        None => Ok(Vec::new()),
    }
}

/// The file, or where that is missing or invalid, the last known good configuration.
fn config_on_machine(state: &StateDir, ledger: &Ledger) -> Result<Config> {
    let problem = match state.config_file() {
        Ok(Some(config)) => return Ok(config),
        Ok(None) => not_joined().fixed_by("Name a configuration with -c SOURCE."),
        Err(problem) => problem,
    };
    saved_config::last_known_good(ledger).ok_or(problem)
}

impl Diagnosis {
    /// For a bundle from a machine where the checks cannot even begin.
    pub async fn without_checks(problem: Problem, platform: &Linux) -> Self {
        let health = Box::pin(repair::run(platform, &Caller::ReadOnly)).await.health;
        Self { checks: vec![Check::new("config", Err(problem))], health }
    }
}
