//! Takes a saved upgrade from whatever phase it is in to its end. Each phase may be repeated.

use std::time::Duration;

use artifacts::files;
use jiff::Timestamp;
use model::components::Inputs;
use model::drain::Drain;
use model::ledger::{Operation, OwnCordon};
use model::rollout::{REQUEST, RolloutPhase};
use model::self_test::SelfTestBaseline;
use model::upgrade::{Phase, Pins, Upgrade};
use model::{ErrorKind, Problem, Result, paths};
use tokio::time::timeout;

use super::closing;
use super::options::{Setback, UpgradeSteps, Upgraded};
use super::prepare::HOLDER;
use crate::discover::Mode;
use crate::ops::drain::{self, DrainOwner};
use crate::ops::platform::{Node, Platform};
use crate::ops::requester::Requester;
use crate::ops::{edits, self_test_gate, switch};
use crate::reconcile::Policy;
use crate::state::{API_TIMEOUT, StateDir, not_joined, try_get_node};

const SHUTDOWN_BEGINS_WITHIN: Duration = Duration::from_secs(30 * 60);

pub(super) async fn save(state: &StateDir, upgrade: &Upgrade) -> Result<()> {
    let operation = Operation::Upgrading(upgrade.clone().into());
    state.update_ledger(|ledger| ledger.operation = Some(operation)).await
}

/// As [`resume`], for an upgrade whose command has gone. Nobody expects a machine to reboot after they
/// have interrupted `reboot`, so that is called off.
pub async fn take_up(platform: &impl UpgradeSteps) -> Result<Upgraded> {
    let ledger = platform.state().ledger()?;
    if let Some(upgrade) = ledger.upgrade()
        && upgrade.reboot
        && !upgrade.remote
        && upgrade.phase == Phase::Draining
    {
        let fix = "Run `nodegraft reboot` again.";
        let problem = Problem::new("the reboot was called off", "its command was interrupted", fix);
        let failure = Some(problem.with_kind(ErrorKind::Cancelled));
        let usable = ledger.cordon != Some(OwnCordon::Kept);
        let phase = Phase::Closing { failure, usable };
        save(platform.state(), &Upgrade { phase, ..upgrade.clone() }).await?;
    }
    resume(platform).await
}

/// As [`finish`], for an upgrade that was cut off, so that the machine may just have booted.
pub(super) async fn resume(platform: &impl UpgradeSteps) -> Result<Upgraded> {
    run_phases(platform, self_test_gate::AFTER_BOOT).await
}

/// Returns early once a reboot has begun. The caller holds the driver lock.
pub async fn finish(platform: &impl UpgradeSteps) -> Result<Upgraded> {
    run_phases(platform, self_test_gate::AFTER_RESTART).await
}

async fn run_phases(platform: &impl UpgradeSteps, patience: Duration) -> Result<Upgraded> {
    let ledger = platform.state().ledger()?;
    let mut run = Run {
        platform,
        api: platform.cluster()?,
        upgrade: ledger.upgrade().cloned().ok_or_else(not_joined)?,
        patience,
    };
    let outcome = Upgraded {
        name: ledger.profile.map(|profile| profile.node_name).unwrap_or_default(),
        from: run.upgrade.from.release.version,
        to: run.upgrade.to.release.version,
        changed: true,
        reboots: run.upgrade.reboot,
    };
    if run.upgrade.remote && run.upgrade.request.is_none() {
        // Release 0.1 has begun it, and saved only that there was a request.
        let node = try_get_node(&run.api).await.ok().flatten();
        run.upgrade.request = node.and_then(|mut node| node.annotations.remove(REQUEST));
    }
    let (failure, usable) = loop {
        run.upgrade.phase = match run.upgrade.phase.clone() {
            Phase::Draining => run.drain().await?,
            Phase::Switching => run.switch_forward().await?,
            Phase::Rebooting if platform.state().path(paths::REBOOT_PENDING).exists() => {
                match run.reboot().await {
                    Ok(()) => return Ok(outcome),
                    Err(problem) => run.closing_unharmed(problem.during("the reboot has failed")),
                }
            }
            Phase::Rebooting => run.check_after_reboot().await?,
            Phase::RollingBack { why } => run.roll_back(why).await?,
            Phase::Closing { failure, usable } => break (failure, usable),
        };
        save(platform.state(), &run.upgrade).await?;
    };
    closing::close(platform, &run.api, &run.upgrade, failure.as_ref(), usable).await?;
    failure.map_or(Ok(outcome), Err)
}

struct Run<'a, P: Platform> {
    platform: &'a P,
    api: P::Cluster,
    upgrade: Upgrade,
    /// The self-test gate's.
    patience: Duration,
}

impl<P: UpgradeSteps> DrainOwner for Run<'_, P> {
    fn now(&self) -> Timestamp {
        self.platform.now()
    }

    async fn save(&self, drain: Drain) -> Result<()> {
        save(self.platform.state(), &Upgrade { drain, ..self.upgrade.clone() }).await
    }

    fn owns_cordon(&self) -> bool {
        self.own_cordon().is_some()
    }

    async fn report(&self, obstacle: &str) {
        self.tell(RolloutPhase::Draining, obstacle).await;
    }

    async fn confirm(&self) -> Result<()> {
        let Some(requester) = self.requester() else { return Ok(()) };
        requester.confirm().await?;
        if self.upgrade.drain.evict {
            requester.confirm_drain(&self.upgrade.drain).await?;
        }
        if self.upgrade.switch_by.is_some_and(|deadline| self.now() > deadline) {
            let fix = "Run the command again.";
            return Err(Problem::new("the request has timed out", "its drain was cut off", fix));
        }
        Ok(())
    }
}

impl<P: UpgradeSteps> Run<'_, P> {
    fn requester(&self) -> Option<Requester<'_, P::Cluster>> {
        Some(Requester { api: &self.api, request: self.upgrade.request.as_ref()? })
    }

    fn own_cordon(&self) -> Option<OwnCordon> {
        self.platform.state().ledger().ok()?.cordon
    }

    /// Tells whoever is waiting how it goes. The upgrade does not depend on that.
    async fn tell(&self, phase: RolloutPhase, message: &str) {
        if let Some(requester) = self.requester() {
            let _ = timeout(API_TIMEOUT, requester.report(phase, message)).await;
        }
    }

    /// For a failure that has left the node as usable as it was.
    fn closing_unharmed(&self, failure: Problem) -> Phase {
        let usable = self.own_cordon() != Some(OwnCordon::Kept);
        Phase::Closing { failure: Some(failure), usable }
    }

    async fn drain(&mut self) -> Result<Phase> {
        let mut drain = self.upgrade.drain;
        if drain.evict {
            self.tell(RolloutPhase::Draining, "").await;
        }
        if let Some(deadline) = self.upgrade.switch_by {
            let left = Duration::try_from(deadline.duration_since(self.platform.now()));
            drain.timeout = drain.timeout.min(left.unwrap_or_default());
        }
        let drained = drain::run(&self.api, &mut drain, &*self).await;
        self.upgrade.drain = drain;
        match drained {
            Ok(()) if self.upgrade.only_reboots() => self.enter_reboot(),
            Ok(()) => Ok(Phase::Switching),
            Err(problem) => {
                let mut what = format!("{} has stopped", self.upgrade.name());
                if !self.upgrade.only_reboots() {
                    what += &format!(", with the node still at {}", self.upgrade.origin());
                }
                Ok(self.closing_unharmed(problem.during(what)))
            }
        }
    }

    async fn switch_forward(&self) -> Result<Phase> {
        self.tell(RolloutPhase::Switching, "").await;
        tracing::info!("switching, for {}", self.upgrade.name());
        match self.switch(&self.upgrade.to, &self.upgrade.from, &self.upgrade.self_test).await {
            Ok(_) if self.upgrade.reboot => self.enter_reboot(),
            Ok(_) => Ok(Phase::Closing { failure: None, usable: true }),
            Err(Setback::Failed(why)) => Ok(Phase::RollingBack { why }),
            Err(Setback::Inconclusive(problem)) => Err(problem),
        }
    }

    /// The mark comes before the phase is saved, or the reboot could pass for done.
    fn enter_reboot(&self) -> Result<Phase> {
        files::write(&self.platform.state().path(paths::REBOOT_PENDING), 0o644, b"")?;
        Ok(Phase::Rebooting)
    }

    async fn reboot(&self) -> Result<()> {
        self.tell(RolloutPhase::Rebooting, "").await;
        // logind may put the shutdown off for a while, and refuses a second order meanwhile.
        let mark = self.platform.state().path(paths::REBOOT_PENDING);
        let ordered = files::read(&mark)?
            .and_then(|text| String::from_utf8(text).ok()?.parse::<Timestamp>().ok());
        if ordered.is_some_and(|ordered| self.platform.now() < ordered + SHUTDOWN_BEGINS_WITHIN) {
            return Ok(());
        }
        self.platform.await_packages().await?;
        tracing::info!("rebooting");
        self.platform.reboot().await?;
        // The machine goes down whether or not this is written.
        let _ = files::write(&mark, 0o644, self.platform.now().to_string().as_bytes());
        Ok(())
    }

    async fn check_after_reboot(&self) -> Result<Phase> {
        match self.switch(&self.upgrade.to, &self.upgrade.from, &self.upgrade.self_test).await {
            Ok(node) => {
                let reasons = self.platform.node_state(&node)?.reboot_needed;
                // Otherwise a group would reboot it for ever.
                let failure = (self.upgrade.is_groups_turn() && !reasons.is_empty()).then(|| {
                    let fix = "Check the machine's clock, and what sets that at each boot.";
                    Problem::new("the reboot has not helped", reasons.join(", "), fix)
                });
                Ok(Phase::Closing { failure, usable: true })
            }
            Err(Setback::Failed(why)) if self.upgrade.only_reboots() => {
                let failure = why
                    .during("the node is not healthy after its reboot")
                    .with_kind(ErrorKind::Other)
                    .fixed_by(STAYS_CORDONED);
                Ok(Phase::Closing { failure: Some(failure), usable: false })
            }
            Err(Setback::Failed(why)) => Ok(Phase::RollingBack { why }),
            Err(Setback::Inconclusive(problem)) => Err(problem),
        }
    }

    async fn roll_back(&self, why: Problem) -> Result<Phase> {
        self.tell(RolloutPhase::RollingBack, &why.what).await;
        tracing::warn!("rolling back to {}, because {}", self.upgrade.origin(), why.what);
        let before = self.upgrade.self_test.clone().tolerating_warnings();
        let back = match self.switch(&self.upgrade.from, &self.upgrade.to, &before).await {
            Ok(_) => Ok(()),
            Err(Setback::Failed(problem)) => Err(problem),
            Err(Setback::Inconclusive(problem)) => return Err(problem),
        };
        if back.is_err() && self.upgrade.was_not_ready && self.upgrade.is_groups_turn() {
            let what = "the node was not Ready before its turn, and the change has not helped";
            return Ok(self.closing_unharmed(why.during(what).with_kind(ErrorKind::Blocked)));
        }
        let usable = back.is_ok();
        Ok(Phase::Closing { failure: Some(rolled_back(why, back, &self.upgrade)), usable })
    }

    /// Gives the node once it works on that side.
    async fn switch(
        &self,
        pins: &Pins,
        other: &Pins,
        before: &SelfTestBaseline,
    ) -> Result<Node<P>, Setback> {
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
        self.platform.await_healthy(&node, self.upgrade.ready_timeout).await?;
        let limit = self.upgrade.ready_timeout;
        let tested = self_test_gate::pass(self.platform, &node, before, self.patience, limit).await;
        tested.map(|()| node).map_err(Setback::Failed)
    }
}

pub(super) fn policy(state: &StateDir, inputs: &Inputs, saves_config: bool) -> Policy<'static> {
    // The health gate follows.
    let policy = Policy { skip_verify: true, ..switch::policy() };
    if saves_config { policy } else { edits::keep(state, inputs, policy) }
}

const STAYS_CORDONED: &str = "Run `nodegraft debug`. The node stays cordoned until an upgrade succeeds or you run `kubectl uncordon`.";

/// Whatever its cause, it is a failure, and not something to try again.
fn rolled_back(why: Problem, back: Result<()>, upgrade: &Upgrade) -> Problem {
    let why = why.with_kind(ErrorKind::Other);
    let name = upgrade.name();
    let origin = upgrade.origin();
    match back {
        Ok(()) => why
            .during(format!("{name} failed, and was rolled back to {origin}"))
            .fixed_by("The node works as before. See `journalctl -u kubelet -u containerd`, remove the cause, and try again."),
        Err(second) => {
            let both = why
                .during(format!("{name} failed, and the node is not healthy back at {origin} either"))
                .and_rollback_failed(&second);
            if upgrade.drain.has_cordoned() { both.fixed_by(STAYS_CORDONED) } else { both }
        }
    }
}
