//! Tells the journal, systemd, other nodegraft processes and the cluster of each new assessment, and
//! keeps the host name, LAN address and version on the Node.

use engine::discover;
use engine::health::daemon_report::DaemonReport;
use engine::state::{API_TIMEOUT, StateDir};
use jiff::{SignedDuration, Timestamp};
use model::health::{Findings, Health, State};
use model::{ErrorKind, Result};
use sd_notify::NotifyState;
use tokio::time::{sleep, timeout};

use super::backoff::{Delays, MAX_DELAY};
use super::shared::Shared;
use super::systemd;

/// An unchanged condition is confirmed this often, which shows that the daemon is alive.
const HEARTBEAT: SignedDuration = SignedDuration::from_mins(10);

/// The command that has started the daemon is still at work on the join.
pub fn is_being_joined(health: &Health) -> bool {
    let findings = health.findings();
    health.state == State::Joining
        && findings.problems().all(|problem| problem.kind == ErrorKind::NotJoined)
}

pub async fn on_machine(shared: &Shared) {
    let invocation = std::env::var("INVOCATION_ID").unwrap_or_default();
    let mut assessments = shared.health.subscribe();
    assessments.mark_changed();
    let mut logged = Vec::new();
    while assessments.changed().await.is_ok() {
        let Some(assessment) = assessments.borrow_and_update().clone() else { continue };
        if is_being_joined(&assessment.health) {
            continue;
        }
        let report = DaemonReport::new(invocation.clone(), &assessment.health);
        logged = log_new(&report.findings, &logged);
        systemd::notify(NotifyState::Status(&report.findings.summary()));
        if let Err(problem) = report.save() {
            tracing::debug!("{}", problem.one_line());
        }
    }
}

/// Gives the titles of all that stands, to be passed as `logged` the next time.
fn log_new(findings: &Findings, logged: &[String]) -> Vec<String> {
    let problems = findings.problems().chain(findings.warnings());
    let problems = problems.map(|problem| (problem.what.clone(), problem.one_line()));
    let drift = findings.drift().map(|step| (step.to_string(), format!("not repaired: {step}")));
    let mut standing = Vec::new();
    for (title, line) in problems.chain(drift) {
        if !logged.contains(&title) {
            tracing::warn!("{line}");
        }
        standing.push(title);
    }
    standing
}

/// A condition that cannot be set now is set after the next reconcile.
pub async fn in_cluster(shared: &Shared) {
    let mut assessments = shared.health.subscribe();
    assessments.mark_changed();
    loop {
        // No reconcile ends during a long drain, and the heartbeat has to go on.
        let _ = timeout(2 * MAX_DELAY, assessments.changed()).await;
        let Some(assessment) = assessments.borrow_and_update().clone() else { continue };
        if assessment.is_from_outage || is_being_joined(&assessment.health) {
            continue;
        }
        let set = timeout(2 * API_TIMEOUT, set_condition(shared, &assessment.health)).await;
        if let Ok(Err(problem)) = set {
            tracing::debug!("{}", problem.one_line());
        }
    }
}

async fn set_condition(shared: &Shared, health: &Health) -> Result<()> {
    let on_node = match &*shared.node.borrow() {
        Some(Ok(Some(node))) => node.condition.clone(),
        _ => return Ok(()),
    };
    let condition = health.condition();
    if let Some((current, confirmed)) = &on_node
        && *current == condition
        && Timestamp::now() < *confirmed + HEARTBEAT
    {
        return Ok(());
    }
    let is_transition = on_node.is_none_or(|(current, _)| current.status != condition.status);
    StateDir::system().client()?.set_condition(&condition, is_transition).await
}

/// No event tells of a new host name or address, so those are looked at periodically too.
pub async fn machine_info(shared: &Shared) {
    let mut snapshots = shared.node.subscribe();
    let mut delays = Delays::default();
    loop {
        let state = StateDir::system();
        let snapshot = snapshots.borrow_and_update().clone();
        if let Some(Ok(Some(node))) = snapshot
            && let Some(config) = state.config_in_force()
            && let info = discover::machine_info::find(&config, &node)
            && !info.is_on(&node)
        {
            let published = async { state.client()?.publish_machine_info(&info, &node).await };
            if let Err(problem) = published.await {
                tracing::debug!("{}", problem.one_line());
            }
            // This also slows a contest with somebody who sets the label too.
            sleep(delays.longer()).await;
        } else if timeout(MAX_DELAY, snapshots.changed()).await.is_err() {
            delays.reset();
        }
    }
}
