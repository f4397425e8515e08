//! `status` and `repair`.

use std::time::Duration;

use engine::ops::repair::{self, Caller};
use engine::state::StateDir;
use jiff::Timestamp;
use model::health::{Health, State};
use model::nvidia::inventory::Gpu;

use crate::cli::{OutputFlags, Repair};
use crate::failure::Failure;
use crate::output::{self, Report, or_dash};
use crate::summary::Plan;

async fn health(command: &str, caller: Caller) -> Result<Health, Failure> {
    host::detect::require_root(command)?;
    Ok(repair::run(&super::this_machine(Duration::from_secs(180)), &caller).await.health)
}

fn print(health: &Health, printing: &OutputFlags) -> Result<(), Failure> {
    crate::console::finish();
    output::report(health, printing.output_format)?;
    if health.healthy { Ok(()) } else { Err(Failure::Reported) }
}

pub async fn status(printing: &OutputFlags) -> Result<(), Failure> {
    print(&health("status", Caller::ReadOnly).await?, printing)
}

pub async fn run(Repair { dry_run, pause, resume, printing }: Repair) -> Result<(), Failure> {
    host::detect::require_root("repair")?;
    if let Some(length) = pause {
        return Ok(output::line(&format!(
            "Repair is paused until {}.",
            StateDir::system().pause(Timestamp::now(), length).await?
        ))?);
    }
    if resume {
        StateDir::system().end_pause()?;
        return Ok(output::line("Repair is not paused.")?);
    }
    if !dry_run {
        return print(&health("repair", Caller::Operator).await?, &printing);
    }
    let Health { state, drift, problems, .. } = health("repair", Caller::ReadOnly).await?;
    if let Some(problem) = problems.first().filter(|_| state != State::Joined) {
        return Err(problem.clone().into());
    }
    problems.iter().for_each(|problem| tracing::warn!("{}", problem.one_line()));
    Ok(output::report(&Plan { changes: drift }, printing.output_format)?)
}

fn gpu_line(Gpu { uuid, address, model, memory_mib, fault }: &Gpu) -> String {
    let state = if fault.is_some() { "out of service" } else { "healthy" };
    format!("{:13}{address}, {model}, {memory_mib} MiB, {uuid}: {state}", "GPU")
}

impl Report for Health {
    fn lines(&self) -> Vec<String> {
        let repair = match self.paused_until {
            Some(until) => format!("paused until {until}"),
            None => self.repair_mode.to_string(),
        };
        let facts = [
            ("Name", or_dash(self.name.as_ref())),
            ("Health", if self.healthy { "healthy" } else { "needs attention" }.into()),
            ("State", self.state.to_string()),
            ("Node", or_dash(self.node.as_ref())),
            ("Kubernetes", or_dash(self.kubernetes)),
            ("Repair", repair),
            ("Credentials", or_dash(self.credentials_until.map(|until| format!("until {until}")))),
        ];
        let steps = [("repaired", &self.repaired), ("drift", &self.drift)];
        let complaints = [("problem", &self.problems), ("warning", &self.warnings)];
        (facts.iter().map(|(name, value)| format!("{name:13}{value}")))
            .chain(self.gpus.iter().map(gpu_line))
            .chain([String::new()])
            .chain(
                steps
                    .iter()
                    .flat_map(|(kind, all)| all.iter().map(move |one| format!("{kind}: {one}"))),
            )
            .chain(
                complaints
                    .iter()
                    .flat_map(|(kind, all)| all.iter().map(move |one| format!("{kind}: {one}"))),
            )
            .collect()
    }
}
