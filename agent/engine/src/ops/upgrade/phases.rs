//! Takes a saved upgrade from whatever phase it is in to its end. Each phase may be repeated.

use jiff::Timestamp;
use model::components::Inputs;
use model::health::Event;
use model::ledger::{Operation, OwnCordon};
use model::rollout::{PROGRESS, REQUEST, RolloutPhase, RolloutProgress};
use model::upgrade::{Phase, Pins, Upgrade};
use model::{Problem, Result, Version};
use tokio::time::timeout;

use super::options::{Setback, UpgradeSteps, Upgraded};
use super::prepare::HOLDER;
use crate::discover::Mode;
use crate::ops::platform::Platform;
use crate::ops::{drain, edits, switch};
use crate::reconcile::Policy;
use crate::state::{API_TIMEOUT, ClusterApi, StateDir, not_joined};

pub(super) async fn save(state: &StateDir, upgrade: &Upgrade) -> Result<()> {
    let operation = Operation::Upgrading(upgrade.clone().into());
    state.update_ledger(|ledger| ledger.operation = Some(operation)).await
}

/// The caller holds the driver lock.
pub async fn finish<P: UpgradeSteps>(platform: &P) -> Result<Upgraded> {
    let ledger = platform.state().ledger()?;
    let mut run = Run {
        platform,
        api: platform.cluster()?,
        upgrade: ledger.upgrade().cloned().ok_or_else(not_joined)?,
    };
    let (failure, usable) = loop {
        run.upgrade.phase = match run.upgrade.phase.clone() {
            Phase::Draining => run.drain().await,
            Phase::Switching => run.switch_forward().await?,
            Phase::RollingBack { why } => run.roll_back(why).await?,
            Phase::Closing { failure, usable } => break (failure, usable),
        };
        save(platform.state(), &run.upgrade).await?;
    };
    run.close(failure.as_ref(), usable).await?;
    if let Some(failure) = failure {
        return Err(failure);
    }
    let name = ledger.profile.map(|profile| profile.node_name).unwrap_or_default();
    Ok(Upgraded { name, from: run.from(), to: run.to(), changed: true })
}

struct Run<'a, P: Platform> {
    platform: &'a P,
    api: P::Cluster,
    upgrade: Upgrade,
}

impl<P: UpgradeSteps> Run<'_, P> {
    fn from(&self) -> Version {
        self.upgrade.from.release.version
    }

    fn to(&self) -> Version {
        self.upgrade.to.release.version
    }

    /// Tells a workstation that is waiting how it goes. The upgrade does not depend on that.
    async fn report(&self, phase: RolloutPhase, message: &str) {
        if self.upgrade.remote {
            let told = [(PROGRESS, Some(progress(phase, message)))];
            let _ = timeout(API_TIMEOUT, self.api.annotate(&told)).await;
        }
    }

    async fn drain(&mut self) -> Phase {
        self.report(RolloutPhase::Draining, "").await;
        let mut drain = self.upgrade.drain;
        let keep = async |drain| {
            save(self.platform.state(), &Upgrade { drain, ..self.upgrade.clone() }).await
        };
        let report = async |obstacle: &str| self.report(RolloutPhase::Draining, obstacle).await;
        let own_cordon = || self.platform.state().ledger().ok()?.cordon;
        let owns_cordon = || own_cordon().is_some();
        let drained = drain::run(&self.api, &mut drain, owns_cordon, keep, report).await;
        self.upgrade.drain = drain;
        let Err(problem) = drained else { return Phase::Switching };
        let what = format!(
            "the upgrade to {} has stopped, with the node still at {}",
            self.to(),
            self.from()
        );
        let usable = own_cordon() != Some(OwnCordon::Kept);
        Phase::Closing { failure: Some(problem.during(what)), usable }
    }

    async fn switch_forward(&self) -> Result<Phase> {
        self.report(RolloutPhase::Switching, "").await;
        tracing::info!("switching to Kubernetes {}", self.to());
        match self.switch(&self.upgrade.to, &self.upgrade.from).await {
            Ok(()) => Ok(Phase::Closing { failure: None, usable: true }),
            Err(Setback::Failed(why)) => Ok(Phase::RollingBack { why }),
            Err(Setback::Inconclusive(problem)) => Err(problem),
        }
    }

    async fn roll_back(&self, why: Problem) -> Result<Phase> {
        self.report(RolloutPhase::RollingBack, &why.what).await;
        tracing::warn!("rolling back to Kubernetes {}, because {}", self.from(), why.what);
        let back = match self.switch(&self.upgrade.from, &self.upgrade.to).await {
            Ok(()) => Ok(()),
            Err(Setback::Failed(problem)) => Err(problem),
            Err(Setback::Inconclusive(problem)) => return Err(problem),
        };
        let usable = back.is_ok();
        Ok(Phase::Closing { failure: Some(rolled_back(why, back, self.from(), self.to())), usable })
    }

    async fn switch(&self, pins: &Pins, other: &Pins) -> Result<(), Setback> {
        let state = self.platform.state();
        // A machine that cannot be looked at has tried neither side.
        let lock = state.lock_converge(HOLDER).await.map_err(Setback::Inconclusive)?;
        let saved_node = self.platform.load_saved(lock.ledger.clone(), None, Mode::Real).await;
        let saved_node = saved_node.map_err(Setback::Inconclusive)?;
        let node = saved_node.pinned_to(pins).map_err(Setback::Failed)?;
        let other = saved_node.pinned_to(other).ok();
        let policy = policy(state, &node.inputs, self.upgrade.saves_config);
        let other = other.as_ref().map(|other| &other.inputs);
        switch::to(state, &lock, &node, other, policy).await.map_err(Setback::Failed)?;
        drop(lock);
        self.platform.await_healthy(&node, self.upgrade.ready_timeout).await
    }

    /// A node that is not `usable` stays cordoned.
    async fn close(&self, failure: Option<&Problem>, usable: bool) -> Result<()> {
        let done = format!("Upgraded from {} to {}.", self.from(), self.to());
        let event = event(self.platform.now(), failure.map_or(Ok(&done), Err));
        let has_cordoned = self.upgrade.drain.has_cordoned();
        let tell_cluster = async {
            if has_cordoned && usable {
                self.api.cordon(false).await?;
                tracing::info!("uncordoned the node");
            }
            if self.upgrade.remote {
                let phase =
                    if event.warning { RolloutPhase::Failed } else { RolloutPhase::Upgraded };
                let progress = progress(phase, &event.message);
                self.api.annotate(&[(REQUEST, None), (PROGRESS, Some(progress))]).await?;
            }
            Result::<()>::Ok(())
        };
        tell_cluster.await.map_err(|problem| {
            let outcome = failure.map_or(done.clone(), Problem::one_line);
            problem
                .during("cannot reopen the node after its upgrade")
                .fixed_by(format!("The daemon does so once it can. {outcome}"))
        })?;
        let _ = timeout(API_TIMEOUT, self.api.post(&event)).await;
        self.platform
            .state()
            .update_ledger(|ledger| {
                ledger.operation = None;
                ledger.failed_upgrade = failure.cloned();
                if has_cordoned {
                    ledger.cordon = if usable { None } else { Some(OwnCordon::Kept) };
                } else if ledger.cordon.is_some() && (failure.is_none() || !usable) {
                    // This upgrade has left an earlier cordon alone, but knows better what it is good for.
                    ledger.cordon = Some(if usable { OwnCordon::ToLift } else { OwnCordon::Kept });
                }
                // After a failure the downloads stay, for the next try.
                if failure.is_none() {
                    self.platform.prune_downloads(ledger);
                }
            })
            .await
    }
}

pub(super) fn policy(state: &StateDir, inputs: &Inputs, saves_config: bool) -> Policy<'static> {
    // The health gate follows.
    let policy = Policy { skip_verify: true, ..switch::policy() };
    if saves_config { policy } else { edits::keep(state, inputs, policy) }
}

fn rolled_back(why: Problem, back: Result<()>, from: Version, to: Version) -> Problem {
    match back {
        Ok(()) => why
            .during(format!("the upgrade to {to} failed, and was rolled back to {from}"))
            .fixed_by("The node works as before. See `journalctl -u kubelet -u containerd`, remove the cause, and upgrade again."),
        Err(second) => why
            .during(format!("the upgrade to {to} failed, and the node is not healthy back at {from} either"))
            .and_rollback_failed(&second)
            .fixed_by("Run `nodegraft debug`. The node stays cordoned until an upgrade succeeds or you run `kubectl uncordon`."),
    }
}

pub(super) fn event(now: Timestamp, outcome: Result<&str, &Problem>) -> Event {
    match outcome {
        Ok(message) => Event::new(now, false, "Upgraded", message),
        Err(problem) => Event::new(now, true, "UpgradeFailed", &problem.one_line()),
    }
}

pub(super) fn progress(phase: RolloutPhase, message: &str) -> String {
    RolloutProgress { id: None, phase, message: message.into() }.annotation()
}
