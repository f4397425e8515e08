//! The checks and downloads of an upgrade. A failure here leaves the node as it was.

use std::collections::BTreeMap;

use cluster::Readiness;
use model::drain::{self, Drain, OnBlocked};
use model::health::Findings;
use model::ledger::{Ledger, Operation, OwnCordon};
use model::self_test::{PodDns, SelfTestBaseline};
use model::upgrade::{Phase, Pins, Upgrade};
use model::{ErrorKind, Problem, Result, nvidia, repair};
use tokio::time::{Instant, timeout_at};

use super::options::{Setback, TurnOptions, UpgradeOptions, UpgradeSteps, Upgraded};
use crate::discover::Mode;
use crate::ops::platform::{Node, Platform};
use crate::ops::requester::Requester;
use crate::ops::{cordon, self_test_gate};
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
    /// Whether the pods are evicted first.
    pub evict: bool,
}

/// It takes no lock, so the node is repaired meanwhile.
pub async fn discover<P: UpgradeSteps>(
    platform: &P,
    options: &UpgradeOptions,
    mode: Mode,
) -> Result<Sides<P>> {
    let state = platform.state();
    let before = platform.saved_node().await?;
    state.check_not_retired()?;
    let from = before.backend.ledger().read(Ledger::pins).ok_or_else(not_joined)?;
    let mut to = match &options.request {
        Some(request) => platform.discover_destination(&before, &from, request, mode).await?,
        None => from.clone(),
    };
    if let Some(turn) = &options.turn {
        to.group.clone_from(&turn.settings);
    }
    let after = before.pinned_to(&to)?;

    let same_software = to.release.kubelet == from.release.kubelet && to.runtime == from.runtime;
    let same_file =
        options.config().is_none() || (to.config == from.config && to.flags == from.flags);
    let same_config = same_file && to.group == from.group;
    let outcome = Upgraded {
        name: before.node_name()?.to_owned(),
        from: from.release.version,
        to: to.release.version,
        changed: !(same_software && same_config) || options.reboot,
        reboots: options.reboot,
    };
    if !same_config {
        after.backend.check_settings(&after.inputs)?;
    }
    if options.reboot {
        check_gpus_survive_reboot::<P>(&before)?;
    }
    let pods_survive = async || {
        check_pods_survive(&from, &to)?;
        if outcome.changed { after.backend.check_pods_survive(&after.inputs).await } else { Ok(()) }
    };
    let evict = match &options.turn {
        Some(_) if !same_software || options.reboot => true,
        Some(_) => match pods_survive().await {
            Err(outage) if outage.is_transient() => return Err(outage),
            survival => survival.is_err(),
        },
        None if options.evict => true,
        None => pods_survive().await.map(|()| false)?,
    };
    Ok(Sides { from, to, before, after, outcome, evict })
}

fn check_gpus_survive_reboot<P: Platform>(node: &Node<P>) -> Result<()> {
    match nvidia::findings(&node.inputs.facts.nvidia).next_boot {
        Some(problem) if node.config()?.nvidia.is_some() => Err(problem
            .during("the node would come back without its GPUs")
            .with_kind(ErrorKind::Blocked)),
        _ => Ok(()),
    }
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

/// Saves the upgrade, unless there is nothing to do. The caller holds the driver lock. `request` is the
/// annotation that asks for it, if one does.
pub async fn begin<P: UpgradeSteps>(
    platform: &P,
    options: &UpgradeOptions,
    request: Option<&str>,
) -> Result<Begun> {
    let state = platform.state();
    let deadline = Instant::now() + options.timeout;
    loop {
        let sides = discover(platform, options, Mode::Real).await?;
        if !sides.outcome.changed {
            forget_failure(platform, &sides.before, options).await?;
            return Ok(Begun::Unchanged(sides.outcome));
        }
        let api = platform.cluster()?;
        if sides.evict {
            // The drain asks again. This spares the downloads.
            drain::check_deletions(&api.workloads().await?, options.may_delete)?;
        }
        let switches = sides.from != sides.to;
        let fetch = async {
            if options.reboot {
                // A new kernel calls for a reboot before its transaction has ended.
                platform.await_packages().await?;
            }
            if switches {
                platform.download(&sides.before, &sides.after).await
            } else {
                Ok(BTreeMap::new())
            }
        };
        let requester = request.map(|request| Requester { api: &api, request });
        let digests = unless_called_off(fetch, deadline, requester.as_ref()).await?;
        let self_test = self_test_baseline(platform, &sides).await?;
        let was_not_ready = matches!(
            sides.before.backend.node_snapshot(),
            Some(Ok(Some(node))) if matches!(node.readiness, Readiness::NotReady(_))
        );

        let Sides { from, to, after, evict, .. } = sides;
        let lock = state.lock_converge(HOLDER).await?;
        if lock.ledger.read(Ledger::pins).as_ref() != Some(&from) {
            // Repair has taken up an edit during the downloads, and the upgrade must not undo that.
            continue;
        }
        if switches {
            platform.try_kubelet(&after, &digests).await?;
            if to.runtime == from.runtime {
                after.backend.validate(&after.inputs).await?;
            }
        }
        if options.request.is_some() {
            tracing::info!("downloaded and verified Kubernetes {}", to.release.version);
        }
        let timeout = deadline - Instant::now();
        let is_asked_by_command = request.is_some() && options.turn.is_none();
        let upgrade = Upgrade {
            phase: Phase::Draining,
            saves_config: options.config().is_some(),
            drain: Drain {
                cordon: if options.turn.is_some() { evict } else { options.cordon },
                evict,
                timeout,
                may_delete: options.may_delete,
                waiting: true,
                on_blocked: on_blocked(options.turn.as_ref(), platform.now()),
            },
            ready_timeout: options.ready_timeout,
            from,
            to,
            digests,
            remote: request.is_some(),
            request: request.map(str::to_owned),
            switch_by: is_asked_by_command.then(|| platform.now() + timeout),
            reboot: options.reboot,
            self_test,
            was_not_ready,
        };
        let operation = Operation::Upgrading(upgrade.into());
        lock.ledger.update(|ledger| ledger.operation = Some(operation)).await?;
        return Ok(Begun::Saved);
    }
}

async fn unless_called_off<T>(
    work: impl Future<Output = Result<T>>,
    deadline: Instant,
    requester: Option<&Requester<'_, impl ClusterApi>>,
) -> Result<T> {
    let withdrawal = async {
        match requester {
            Some(requester) => requester.withdrawal().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        done = timeout_at(deadline, work) => done.map_err(|_| timed_out())?,
        problem = withdrawal => Err(problem),
    }
}

async fn self_test_baseline<P: UpgradeSteps>(
    platform: &P,
    sides: &Sides<P>,
) -> Result<SelfTestBaseline> {
    let baseline = self_test_gate::baseline(platform, &sides.before).await?;
    let dns = |node: &Node<P>| {
        let kubelet = &node.config().ok()?.kubelet;
        Some(PodDns::of(&node.inputs.facts, node.inputs.cluster.as_ref()?, kubelet))
    };
    let has_same_dns = dns(&sides.before) == dns(&sides.after);
    Ok(if sides.evict && has_same_dns { baseline.without_cluster_dns() } else { baseline })
}

fn on_blocked(turn: Option<&TurnOptions>, now: jiff::Timestamp) -> OnBlocked {
    let Some(turn) = turn else { return OnBlocked::Wait };
    // A period that ends after the year 9999 is as good as none.
    let with_deadline = |grace_period| {
        Some(OnBlocked::Delete { grace_period, deadline: now.checked_add(grace_period).ok()? })
    };
    turn.termination_grace_period.and_then(with_deadline).unwrap_or(OnBlocked::Yield)
}

/// The node is where it is asked to be. If it also works, an earlier failure no longer keeps it cordoned.
async fn forget_failure<P: UpgradeSteps>(
    platform: &P,
    node: &Node<P>,
    options: &UpgradeOptions,
) -> Result<()> {
    let is_kept = node.backend.ledger().read(|ledger| ledger.cordon == Some(OwnCordon::Kept));
    if is_kept {
        let check = async {
            let healthy = platform.await_healthy(node, options.ready_timeout).await;
            healthy
                .map_err(|(Setback::Failed(problem) | Setback::Inconclusive(problem))| problem)?;
            let findings = Findings::from_iter(platform.self_test(node).await?.findings);
            findings.problems().next().cloned().map_or(Ok(()), Err)
        };
        check.await.map_err(|problem| problem.during("the node stays cordoned"))?;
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
        "the downloads or the system's own updates did not finish, and the node is unchanged",
        "Downloads go on from where they stopped at the next try. A command takes a longer --timeout.",
    )
    .with_kind(ErrorKind::Blocked)
}
