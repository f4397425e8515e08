//! The checks and downloads of an upgrade. A failure here leaves the node as it was.

use model::drain::{self, Drain};
use model::ledger::{Ledger, Operation, OwnCordon};
use model::upgrade::{Phase, Pins, Upgrade};
use model::{Problem, Result, repair};
use tokio::time::{Instant, timeout_at};

use super::options::{Setback, UpgradeOptions, UpgradeSteps, Upgraded};
use crate::discover::Mode;
use crate::ops::cordon;
use crate::ops::platform::{Node, Platform};
use crate::resources::Backend;
use crate::state::{ClusterApi, not_joined, saved_config};

pub const HOLDER: &str = "nodegraft upgrade";

/// The two sides of an upgrade.
pub struct Sides<P: Platform> {
    pub from: Pins,
    pub to: Pins,
    pub before: Node<P>,
    pub after: Node<P>,
    pub outcome: Upgraded,
}

/// It takes no lock, so the node is repaired meanwhile.
pub async fn discover<P: UpgradeSteps>(
    platform: &P,
    options: &UpgradeOptions,
    mode: Mode,
) -> Result<Sides<P>> {
    let state = platform.state();
    let before = platform.load_saved(state.open_ledger()?, None, Mode::DryRun).await?;
    state.check_not_retired()?;
    let from = before.backend.ledger().read(Ledger::pins).ok_or_else(not_joined)?;
    let to = platform.discover_destination(&before, &from, &options.request, mode).await?;
    let after = before.pinned_to(&to)?;

    let same_software = to.release.kubelet == from.release.kubelet && to.runtime == from.runtime;
    let same_config =
        options.request.config.is_none() || (to.config == from.config && to.flags == from.flags);
    let outcome = Upgraded {
        name: before.node_name()?.to_owned(),
        from: from.release.version,
        to: to.release.version,
        changed: !(same_software && same_config),
    };
    if !same_config {
        after.backend.check_settings(&after.inputs)?;
    }
    if !options.evict {
        check_pods_survive(&from, &to)?;
        if outcome.changed {
            after.backend.check_pods_survive(&after.inputs).await?;
        }
    }
    Ok(Sides { from, to, before, after, outcome })
}

pub fn check_pods_survive(from: &Pins, to: &Pins) -> Result<()> {
    let before = (&saved_config::of_pins(from)?, &from.containerd_fragments[..]);
    let after = (&saved_config::of_pins(to)?, &to.containerd_fragments[..]);
    repair::check_edit(before, after).map_err(|problem| {
        problem.fixed_by("Leave out --skip pod-validation, so that the upgrade drains the node.")
    })
}

pub enum Begun {
    Saved,
    Unchanged(Upgraded),
}

/// Saves the upgrade, unless there is nothing to do. The caller holds the driver lock.
pub async fn begin(
    platform: &impl UpgradeSteps,
    options: &UpgradeOptions,
    remote: bool,
) -> Result<Begun> {
    let state = platform.state();
    let deadline = Instant::now() + options.timeout;
    loop {
        let Sides { from, to, before, after, outcome } =
            discover(platform, options, Mode::Real).await?;
        if !outcome.changed {
            forget_failure(platform, &before, options).await?;
            return Ok(Begun::Unchanged(outcome));
        }
        if options.evict {
            // The drain asks again. This spares the downloads.
            drain::check_deletions(&platform.cluster()?.workloads().await?, options.may_delete)?;
        }
        let downloaded = timeout_at(deadline, platform.download(&before, &after)).await;
        let digests = downloaded.map_err(|_| timed_out())??;

        let lock = state.lock_converge(HOLDER).await?;
        if lock.ledger.read(Ledger::pins).as_ref() != Some(&from) {
            // Repair has taken up an edit during the downloads, and the upgrade must not undo that.
            continue;
        }
        platform.try_kubelet(&after, &digests).await?;
        if to.runtime == from.runtime {
            after.backend.validate(&after.inputs).await?;
        }
        tracing::info!("downloaded and verified Kubernetes {}", to.release.version);
        let upgrade = Upgrade {
            phase: Phase::Draining,
            saves_config: options.request.config.is_some(),
            drain: Drain {
                cordon: options.cordon,
                evict: options.evict,
                timeout: deadline - Instant::now(),
                may_delete: options.may_delete,
                waiting: true,
            },
            ready_timeout: options.ready_timeout,
            from,
            to,
            digests,
            remote,
        };
        let operation = Operation::Upgrading(upgrade.into());
        lock.ledger.update(|ledger| ledger.operation = Some(operation)).await?;
        return Ok(Begun::Saved);
    }
}

/// The node is where it is asked to be. If it also works, an earlier failure no longer keeps it cordoned.
async fn forget_failure<P: UpgradeSteps>(
    platform: &P,
    node: &Node<P>,
    options: &UpgradeOptions,
) -> Result<()> {
    let is_kept = node.backend.ledger().read(|ledger| ledger.cordon == Some(OwnCordon::Kept));
    if is_kept
        && let Err(Setback::Failed(problem) | Setback::Inconclusive(problem)) =
            platform.await_healthy(node, options.ready_timeout).await
    {
        return Err(problem.during("the node stays cordoned"));
    }
    let lock = platform.state().lock_converge(HOLDER).await?;
    let forget = |ledger: &mut Ledger| {
        ledger.failed_upgrade = None;
        ledger.cordon = ledger.cordon.and(Some(OwnCordon::ToLift));
    };
    lock.ledger.update(forget).await?;
    cordon::settle(platform, &lock).await
}

fn timed_out() -> Problem {
    Problem::new(
        "the upgrade has timed out",
        "the downloads did not finish, and the node is unchanged",
        "Run it again with a longer --timeout. Downloads go on from where they stopped.",
    )
}
