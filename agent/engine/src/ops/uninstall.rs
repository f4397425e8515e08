//! `uninstall`: leave the cluster while the node is intact, stop its pods, and reconcile to nothing.

use std::time::Duration;

use model::components::containerd;
use model::drain::{Deletions, Drain, OnBlocked};
use model::ledger::{Goal, Ledger, Operation, OwnCordon};
use model::plan::Change;
use model::removal;
use model::uninstall::{Phase, Removal};
use model::{Problem, Result, paths, workload};

use super::drain;
use super::platform::Platform;
use crate::reconcile::{Policy, Reconciler, Target};
use crate::state::{API_TIMEOUT, ClusterApi, StateDir};

const HOLDER: &str = "nodegraft uninstall";
const TO_SKIP: &str = "To stop them where they are, add `--skip pod-validation`.";

pub trait UninstallSteps: Platform {
    /// Refuses on a machine that another tool has set up.
    fn check_is_ours(&self) -> Result<()>;

    /// `None` on a clone, whose name is its original's.
    fn node_name(&self, ledger: &Ledger) -> Option<String>;

    fn has_pods(&self, ledger: &Ledger) -> bool;

    /// As containerd knows them, each `namespace/name`.
    async fn running_workloads(&self) -> Result<Vec<String>>;

    /// Ends the machine's registration with AWS.
    async fn deregister(&self) -> Result<()>;

    /// A containerd that is down can neither stop pods nor say who else uses it.
    async fn revive_runtime(&self);

    /// Whether something else has come to use the containerd that we brought, if that can be told.
    async fn runtime_is_shared(&self, ledger: &Ledger) -> Option<bool>;

    /// Stops kubelet, the pods and the overlay. The caller holds the converge lock.
    async fn stop_node(&self, ledger: &Ledger, removal: &Removal) -> Result<()>;

    /// Removes what the components have left at run time, which the ledger does not list.
    async fn remove_residue(&self, ledger: &Ledger, removal: &Removal) -> Result<()>;

    /// Removes the daemon, the binary and the state, in the one order that a boot can still finish.
    /// Says whether copies of overwritten files remain.
    async fn remove_self(&self, backend: &Self::Backend) -> Result<bool>;

    /// For a machine with nothing but state. Says whether copies of overwritten files remain.
    fn remove_state(&self) -> Result<bool>;

    fn empty_cache(&self) -> Result<()>;
}

pub struct UninstallOptions {
    pub drain: bool,
    pub may_delete: Deletions,
    /// Workloads are stopped where they are.
    pub ignore_workloads: bool,
    pub deregister: bool,
    pub force: bool,
    pub timeout: Duration,
}

#[derive(Default)]
pub struct Removed {
    pub found_something: bool,
    /// The Node that is left in the cluster.
    pub node_name: Option<String>,
    /// It is a hybrid node of EKS.
    pub is_billed: bool,
    pub kept_copies: bool,
}

/// Whether nodegraft has made this machine a node, or has begun to.
fn is_node(state: &StateDir, ledger: &Ledger) -> bool {
    ledger.goal == Some(Goal::Joined) || state.path(paths::PROFILE).exists()
}

/// Fails if the drain that is asked for could not begin now.
pub async fn preview(
    platform: &impl UninstallSteps,
    options: &UninstallOptions,
) -> Result<Vec<Change>> {
    let ledger = platform.state().ledger()?;
    if options.drain && plan_drain(platform, &ledger, options).await?.evict {
        drain::preview(&platform.cluster()?, options.may_delete).await?;
    }
    Ok(removal::plan(&ledger, platform.runtime_is_shared(&ledger).await == Some(true)))
}

pub async fn uninstall(
    platform: &impl UninstallSteps,
    options: &UninstallOptions,
) -> Result<Removed> {
    let state = platform.state();
    let _driver = state.lock_driver(HOLDER).await?;
    let ledger = state.ledger()?;
    if ledger.goal.is_none() {
        platform.check_is_ours()?;
        if ledger.operation.is_none() && !state.path(paths::IDENTITY_DIR).exists() {
            return Ok(Removed { kept_copies: platform.remove_state()?, ..Removed::default() });
        }
    }
    let removal = match ledger.operation.clone() {
        Some(Operation::Removing(earlier)) => {
            tracing::info!("going on with the uninstall that was cut off");
            Removal {
                drain: Drain {
                    timeout: options.timeout,
                    may_delete: options.may_delete,
                    evict: earlier.drain.evict && !options.ignore_workloads,
                    ..earlier.drain
                },
                deregister: options.deregister && earlier.deregister,
                force: options.force || earlier.force,
                ..earlier
            }
        }
        _ => Removal {
            phase: Phase::Leaving,
            node_name: platform.node_name(&ledger),
            drain: plan_drain(platform, &ledger, options).await?,
            deregister: options.deregister,
            force: options.force,
            brought_runtime: containerd::is_ours(&ledger),
            keep_runtime: false,
            displaced: ledger.upgrade().cloned().map(Box::new),
        },
    };
    if save(state, &removal).await.is_err() {
        // The disk may be full, and an uninstall is one way to free it.
        platform.empty_cache()?;
        save(state, &removal).await?;
    }
    finish(platform).await
}

async fn save(state: &StateDir, removal: &Removal) -> Result<()> {
    state
        .update_ledger(|ledger| ledger.operation = Some(Operation::Removing(removal.clone())))
        .await
}

/// Refuses while workloads run and nobody has said what is to become of them. The cluster knows
/// best; without it or without a Node, containerd is asked.
async fn plan_drain(
    platform: &impl UninstallSteps,
    ledger: &Ledger,
    options: &UninstallOptions,
) -> Result<Drain> {
    let mut drain = Drain {
        cordon: false,
        evict: false,
        timeout: options.timeout,
        may_delete: options.may_delete,
        waiting: true,
        on_blocked: OnBlocked::Wait,
    };
    if !is_node(platform.state(), ledger) || (options.ignore_workloads && !options.drain) {
        return Ok(drain);
    }
    let from_cluster = async {
        let api = platform.cluster()?;
        if api.node().await?.is_none() {
            return Ok(None);
        }
        api.workloads().await.map(Some)
    };
    let (pods, fix) = match from_cluster.await {
        Ok(Some(pods)) => {
            drain.cordon = true;
            drain.evict = options.drain;
            let names = pods.iter().map(ToString::to_string).collect();
            (names, format!("Add --drain to evict them first. {TO_SKIP}"))
        }
        _ if !platform.has_pods(ledger) => return Ok(drain),
        other => {
            let why = match other {
                Err(problem) => problem.what,
                Ok(_) => "the cluster has no Node for this machine".into(),
            };
            let pods = platform.running_workloads().await.map_err(|problem| {
                problem
                    .during("cannot tell whether workloads run here")
                    .fixed_by(format!("Start containerd. {TO_SKIP}"))
            })?;
            (pods, format!("They cannot be drained, because {why}. {TO_SKIP}"))
        }
    };
    if pods.is_empty() || drain.evict || options.ignore_workloads {
        return Ok(drain);
    }
    let cause = format!("this node has the pods {}", workload::names(&pods));
    Err(Problem::new("cannot uninstall while workloads run", cause, fix))
}

/// Goes on from the saved phase. The caller holds the driver lock.
pub(super) async fn finish(platform: &impl UninstallSteps) -> Result<Removed> {
    let state = platform.state();
    let ledger = state.ledger()?;
    let Some(Operation::Removing(mut removal)) = ledger.operation.clone() else {
        return Ok(Removed::default());
    };
    if removal.phase == Phase::Leaving {
        leave(platform, &mut removal).await?;
        removal.phase = Phase::Stopping;
        if is_node(state, &ledger) && removal.brought_runtime {
            platform.revive_runtime().await;
        }
        let shared = platform.runtime_is_shared(&ledger).await;
        removal.keep_runtime = shared == Some(true);
        removal.brought_runtime &= shared.is_some();
        save(state, &removal).await?;
    }
    if removal.phase == Phase::Stopping {
        if is_node(state, &ledger) {
            let _lock = state.lock_converge(HOLDER).await?;
            platform.stop_node(&ledger, &removal).await?;
        }
        removal.phase = Phase::Undoing;
        save(state, &removal).await?;
    }
    let kept_copies = revert_all(platform, &removal).await?;
    let is_on_eks = ledger.cluster.is_some_and(|cluster| cluster.kubeadm.is_none());
    let is_billed = is_on_eks && removal.node_name.is_some();
    Ok(Removed { found_something: true, node_name: removal.node_name, is_billed, kept_copies })
}

/// Says whether copies of overwritten files remain.
async fn revert_all(platform: &impl UninstallSteps, removal: &Removal) -> Result<bool> {
    let lock = platform.state().lock_converge(HOLDER).await?;
    let ledger = lock.ledger.read(Ledger::clone);
    let backend = platform.backend(lock.ledger.clone())?;
    if removal.keep_runtime {
        tracing::warn!("leaving containerd, which something else uses");
    }
    let target = Target::Nothing { keep_runtime: removal.keep_runtime };
    Reconciler::new(&backend).run(&lock, target, &Policy::default()).await?.check_all()?;
    platform.remove_residue(&ledger, removal).await?;
    platform.remove_self(&backend).await
}

struct Leaving<'a, P> {
    platform: &'a P,
    saved: Removal,
}

impl<P: Platform> drain::DrainOwner for Leaving<'_, P> {
    fn now(&self) -> jiff::Timestamp {
        self.platform.now()
    }

    async fn save(&self, drain: Drain) -> Result<()> {
        save(self.platform.state(), &Removal { drain, ..self.saved.clone() }).await
    }
}

/// A failure calls the uninstall off. Only the daemon waits for AWS, since it may have come up
/// before the network.
async fn leave(platform: &impl UninstallSteps, removal: &mut Removal) -> Result<()> {
    let state = platform.state();
    // Without evictions, the cordon is a courtesy that nothing waits for.
    if !removal.drain.evict {
        removal.drain.timeout = API_TIMEOUT;
    }
    if let Ok(api) = platform.cluster()
        && (removal.drain.cordon || removal.drain.evict)
    {
        let owner = Leaving { platform, saved: removal.clone() };
        if let Err(problem) = drain::run(&api, &mut removal.drain, &owner).await
            && removal.drain.evict
        {
            return call_off(platform, removal, problem).await;
        }
    }
    // A machine that SSM has dropped could not drain again.
    removal.drain.evict = false;
    save(state, removal).await?;
    if !removal.deregister {
        return Ok(());
    }
    match platform.deregister().await {
        Err(problem) if !platform.in_daemon() => call_off(platform, removal, problem).await,
        outcome => outcome,
    }
}

async fn call_off(platform: &impl Platform, removal: &Removal, mut problem: Problem) -> Result<()> {
    let mut is_still_cordoned = false;
    if removal.drain.has_cordoned()
        && let Err(second) = async { platform.cluster()?.cordon(false).await }.await
    {
        tracing::warn!("{}", second.during("cannot uncordon the node").one_line());
        problem.fix += " The node is still cordoned, and the daemon lifts that once it can.";
        is_still_cordoned = true;
    }
    let call_off = |ledger: &mut Ledger| {
        ledger.operation = removal.displaced.clone().map(Operation::Upgrading);
        if is_still_cordoned {
            ledger.cordon = Some(OwnCordon::ToLift);
        }
    };
    platform.state().update_ledger(call_off).await?;
    Err(problem.during("the uninstall has stopped, with the node intact"))
}
