//! `debug`: checks everything that a node depends on, and changes nothing.

use host::detect;
use model::Result;
use model::config::Config;
use model::health::{Check, Health, State};

use super::platform::Linux;
use crate::health::{member, surroundings};
use crate::ops::repair::{self, Caller};
use crate::state::{StateDir, not_joined, saved_config};

pub struct Diagnosis {
    pub checks: Vec<Check>,
    pub health: Health,
}

/// Without a `config`, the one on the machine is checked, or failing that the last good one.
pub async fn diagnose(config: Option<Config>, platform: &Linux) -> Result<Diagnosis> {
    let ledger = StateDir::system().ledger()?;
    let last_good = || saved_config::last_known_good(&ledger);
    let config =
        match config.map_or_else(|| StateDir::system().config_file(), |given| Ok(Some(given))) {
            Ok(Some(config)) => config,
            Ok(None) => last_good()
                .ok_or_else(|| not_joined().fixed_by("Name a configuration with -c SOURCE."))?,
            Err(problem) => last_good().ok_or(problem)?,
        };
    let mut proxy = host::proxy::configured(config.proxy.as_ref());
    if let Some(cluster) = &ledger.cluster {
        proxy = proxy.bypassing(&cluster.connection, &[]);
    }
    let facts = detect::facts(None).await?;
    let http = net::Http::public(&proxy)?;
    let node = member::Subject { config: &config, facts: &facts, ledger: &ledger, http: &http };
    let (machine, aws, member, round) = tokio::join!(
        surroundings::machine(&config, &facts),
        surroundings::aws(&config, &http),
        node.checks(),
        repair::run(platform, &Caller::ReadOnly)
    );
    let health = round.health;
    let checks = [machine, aws, member, vec![drift(&health)]].concat();
    Ok(Diagnosis { checks, health })
}

impl Diagnosis {
    /// For a bundle from a machine where the checks cannot even begin.
    pub async fn without_checks(problem: model::Problem, platform: &Linux) -> Self {
        let health = repair::run(platform, &Caller::ReadOnly).await.health;
        Self { checks: vec![Check::new("config", Err(problem))], health }
    }
}

fn drift(health: &Health) -> Check {
    let steps: Vec<String> = health.drift.iter().map(ToString::to_string).collect();
    match (health.state, health.problems.first()) {
        (State::Absent | State::Installed, _) => {
            Check::skipped("drift", "the machine has not joined")
        }
        _ if !steps.is_empty() => {
            let problem = model::Problem::new(
                "the node has drifted",
                steps.join("; "),
                "Run `nodegraft repair`.",
            );
            Check::new("drift", Err(problem))
        }
        // Where another check has the same cause, that one says more.
        (_, Some(problem)) => Check::advisory("drift", Err(problem.clone())),
        (_, None) => Check::new("drift", Ok("everything is in place".into())),
    }
}
