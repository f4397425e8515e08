//! One whole repair.

use std::path::PathBuf;
use std::time::Duration;

use model::health::State;
use model::ledger::Ledger;
use model::nvidia::inventory;
use model::upgrade::Phase;
use model::{Problem, Result, paths};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::repair_loop::repair_node;
use super::resume::resume_operation;
use super::steps::{Caller, RepairReport, RepairSteps};
use crate::state::{PAUSE, StateDir, unfinished};

/// How often the daemon repairs the node while it waits for a drain or for downloads.
const MEANWHILE: Duration = Duration::from_secs(30);

/// Whatever goes wrong ends up among the problems.
pub async fn run(platform: &impl RepairSteps, caller: &Caller) -> RepairReport {
    let state = platform.state();
    let resumed = match caller {
        Caller::ReadOnly => Ok(()),
        Caller::Operator => resume(platform, caller).await,
        Caller::Daemon(_) => {
            let ended = Notify::new();
            let resume = async {
                let resumed = resume(platform, caller).await;
                ended.notify_one();
                resumed
            };
            let (resumed, ()) = tokio::join!(resume, Box::pin(keep_repairing(platform, &ended)));
            resumed
        }
    };
    let mut report = RepairReport::default();
    let repaired = repair_node(platform, caller, is_at_rest, &mut report).await;
    let health = &mut report.health;
    match health.state {
        State::Joined | State::Upgrading => {
            health.problems.extend(resumed.err().into_iter().chain(repaired.err()));
        }
        // That there is no node to repair follows from the first.
        _ => health.problems.extend(resumed.and(repaired).err()),
    }
    if !caller.is_daemon() && health.state == State::Upgrading && health.problems.is_empty() {
        health.problems.extend(unclosed_upgrade(state));
    }
    report.health = report.health.judged();
    report.watched.extend([paths::CONFIG, PAUSE, inventory::PATH].map(PathBuf::from));
    report.restart = caller.is_daemon() && take_owed_restart(state).await;
    report
}

/// An upgrade that has switched and cannot see the API server may need a new CA, address or
/// certificate first. The driver lock is still held then, so the side that it has switched to stands.
async fn resume(platform: &impl RepairSteps, caller: &Caller) -> Result<()> {
    let is_stalled = |ledger: &Ledger| ledger.upgrade().is_some() && !is_at_rest(ledger);
    let after_failure = async || Box::pin(repair_quietly(platform, is_stalled)).await;
    resume_operation(platform, caller, after_failure).await
}

/// While an upgrade only waits for its drain, for a reboot or for the API server, the node is still repaired.
fn is_at_rest(ledger: &Ledger) -> bool {
    match ledger.upgrade() {
        Some(upgrade) => {
            matches!(upgrade.phase, Phase::Draining | Phase::Rebooting | Phase::Closing { .. })
        }
        None => State::of(ledger) == State::Joined,
    }
}

fn unclosed_upgrade(state: &StateDir) -> Option<Problem> {
    let ledger = state.ledger().ok()?;
    if ledger.upgrade()?.phase == Phase::Draining {
        return None;
    }
    ledger.operation.as_ref().map(unfinished)
}

/// An upgrade by the daemon itself holds up its reconcile, and a drain cannot end while kubelet or
/// containerd is down. A repair that has begun is never cut short.
async fn keep_repairing(platform: &impl RepairSteps, ended: &Notify) {
    while timeout(MEANWHILE, ended.notified()).await.is_err() {
        repair_quietly(platform, is_at_rest).await;
    }
}

async fn repair_quietly(platform: &impl RepairSteps, when: fn(&Ledger) -> bool) {
    let caller = if platform.in_daemon() { Caller::Daemon(None) } else { Caller::Operator };
    if let Err(problem) = repair_node(platform, &caller, when, &mut RepairReport::default()).await {
        tracing::debug!("{}", problem.one_line());
    }
}

/// The daemon cannot restart itself in the middle of a reconcile, so it does that last.
async fn take_owed_restart(state: &StateDir) -> bool {
    let is_owed =
        |ledger: Ledger| is_at_rest(&ledger) && ledger.restarts_owed.contains(paths::AGENT_UNIT);
    if !state.ledger().is_ok_and(is_owed) {
        return false;
    }
    let mut was_owed = false;
    let take = |ledger: &mut Ledger| was_owed = ledger.restarts_owed.remove(paths::AGENT_UNIT);
    state.update_ledger(take).await.is_ok() && was_owed
}
