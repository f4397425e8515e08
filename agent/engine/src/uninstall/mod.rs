//! `uninstall`: leave the cluster while the node is intact, stop its pods, and desire nothing.

mod teardown;

use std::path::Path;
use std::time::Duration;

use host::net::Http;
use host::{images, tree};
use identity::Identity;
use model::drain::{Deletions, Drain};
use model::ledger::{Goal, Ledger, Operation};
use model::plan::Change;
use model::removal::{self, Phase, Removal};
use model::workload;
use model::{Problem, Result, paths};

use crate::session::{self, Options};
use crate::{adoption, book, drain, recall};

pub struct Order {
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
    pub kept_copies: bool,
}

/// Whether nodegraft has made this machine a node, or has begun to.
fn is_node(ledger: &Ledger) -> bool {
    ledger.goal == Some(Goal::Joined) || Path::new(paths::PROFILE).exists()
}

/// Fails if the drain that is asked for could not begin now.
pub async fn preview(order: &Order) -> Result<Vec<Change>> {
    let ledger = book::peek()?;
    if order.drain && check_workloads(&ledger, order).await?.evict {
        drain::preview(&recall::saved_api()?, order.may_delete).await?;
    }
    Ok(removal::plan(&ledger, teardown::runtime_is_shared(&ledger).await == Some(true)))
}

pub async fn uninstall(order: Order, options: &Options) -> Result<Removed> {
    let _driver = session::take(paths::DRIVER_LOCK, "nodegraft uninstall").await?;
    let ledger = book::peek()?;
    if ledger.goal.is_none() {
        adoption::check_is_done("uninstall")?;
    }
    if ledger.goal.is_none()
        && ledger.operation.is_none()
        && !Path::new(paths::IDENTITY_DIR).exists()
    {
        return teardown::remove_state()
            .map(|kept_copies| Removed { kept_copies, ..Removed::default() });
    }
    let Order { deregister, force, timeout, may_delete, .. } = order;
    let removal = match ledger.operation.clone() {
        Some(Operation::Removing(earlier)) => {
            tracing::info!("going on with the uninstall that was cut off");
            let drain = Drain {
                timeout,
                may_delete,
                evict: earlier.drain.evict && !order.ignore_workloads,
                ..earlier.drain
            };
            Removal {
                drain,
                deregister: deregister && earlier.deregister,
                force: force || earlier.force,
                ..earlier
            }
        }
        _ => {
            // A clone's name is its original's.
            let identity = ledger.profile.clone().map_or_else(Identity::saved, Identity::of);
            let node_name = identity.ok().map(|identity| identity.profile().node_name.clone());
            let drain = check_workloads(&ledger, &order).await?;
            Removal {
                phase: Phase::Leaving,
                node_name,
                drain,
                deregister,
                force,
                brought_runtime: removal::brought_runtime(&ledger),
                keep_runtime: false,
                displaced: ledger.upgrade().cloned().map(Box::new),
            }
        }
    };
    if save(&removal).await.is_err() {
        // The disk may be full, and an uninstall is one way to free it.
        tree::remove(Path::new(paths::CACHE))?;
        save(&removal).await?;
    }
    finish(options).await
}

async fn save(removal: &Removal) -> Result<()> {
    book::amend(|ledger| ledger.operation = Some(Operation::Removing(removal.clone()))).await
}

/// Refuses while workloads run and nobody has said what is to become of them. The cluster knows
/// best; without it or without a Node, containerd is asked.
async fn check_workloads(ledger: &Ledger, order: &Order) -> Result<Drain> {
    const WHAT: &str = "cannot uninstall while workloads run";
    const SKIP: &str = "To stop them where they are, add `--skip pod-validation`.";
    let mut drain = Drain {
        cordon: false,
        evict: false,
        timeout: order.timeout,
        may_delete: order.may_delete,
        waiting: true,
    };
    if !is_node(ledger) || (order.ignore_workloads && !order.drain) {
        return Ok(drain);
    }
    let from_cluster = async {
        let api = recall::saved_api()?;
        if api.node().await?.is_none() {
            return Ok(None);
        }
        api.workloads().await.map(Some)
    };
    let (pods, fix) = match from_cluster.await {
        Ok(Some(pods)) => {
            drain.cordon = true;
            drain.evict = order.drain;
            let names = pods.iter().map(ToString::to_string).collect();
            (names, format!("Add --drain to evict them first. {SKIP}"))
        }
        _ if !teardown::has_pods(ledger) => return Ok(drain),
        other => {
            let why = other
                .err()
                .map_or("the cluster has no Node for this machine".into(), |one| one.what);
            let pods = images::workloads().await.map_err(|problem| {
                problem
                    .during("cannot tell whether workloads run here")
                    .fixed_by(format!("Start containerd. {SKIP}"))
            })?;
            (pods, format!("They cannot be drained, because {why}. {SKIP}"))
        }
    };
    if pods.is_empty() || drain.evict || order.ignore_workloads {
        return Ok(drain);
    }
    Err(Problem::new(WHAT, format!("this node has the pods {}", workload::names(&pods)), fix))
}

/// Goes on from the saved phase. The caller holds the driver lock.
pub(crate) async fn finish(options: &Options) -> Result<Removed> {
    let ledger = book::peek()?;
    let Some(Operation::Removing(mut removal)) = ledger.operation.clone() else {
        return Ok(Removed::default());
    };
    if removal.phase == Phase::Leaving {
        leave(&mut removal, options).await?;
        removal.phase = Phase::Stopping;
        if is_node(&ledger) && removal.brought_runtime {
            teardown::revive_runtime().await;
        }
        let shared = teardown::runtime_is_shared(&ledger).await;
        removal.keep_runtime = shared == Some(true);
        removal.brought_runtime &= shared.is_some();
        save(&removal).await?;
    }
    if removal.phase == Phase::Stopping {
        if is_node(&ledger) {
            teardown::stop_node(&ledger, &removal).await?;
        }
        removal.phase = Phase::Undoing;
        save(&removal).await?;
    }
    let kept_copies = teardown::undo_all(&removal, options).await?;
    Ok(Removed { found_something: true, node_name: removal.node_name, kept_copies })
}

/// A failure calls the uninstall off. Only the service waits for AWS, since it may have come up
/// before the network.
async fn leave(removal: &mut Removal, options: &Options) -> Result<()> {
    // Without evictions, the cordon is a courtesy that nothing waits for.
    if !removal.drain.evict {
        removal.drain.timeout = recall::GLANCE;
    }
    if let Ok(api) = recall::saved_api()
        && (removal.drain.cordon || removal.drain.evict)
    {
        let saved = removal.clone();
        let keep = async |drain| save(&Removal { drain, ..saved.clone() }).await;
        if let Err(problem) = drain::run(&api, &mut removal.drain, keep, async |_| {}).await
            && removal.drain.evict
        {
            return call_off(removal, problem).await;
        }
    }
    // A machine that SSM has dropped could not drain again.
    removal.drain.evict = false;
    save(removal).await?;
    if !removal.deregister {
        return Ok(());
    }
    match identity::deregister(&Http::public()?).await {
        Err(problem) if !options.in_service => call_off(removal, problem).await,
        outcome => outcome,
    }
}

async fn call_off(removal: &Removal, mut problem: Problem) -> Result<()> {
    if removal.drain.has_cordoned()
        && let Err(second) = async { recall::saved_api()?.cordon(false).await }.await
    {
        tracing::warn!("{}", second.during("cannot uncordon the node").one_line());
        problem.fix += " The node may still be cordoned: to keep it, run `kubectl uncordon`.";
    }
    let displaced = removal.displaced.clone().map(Operation::Upgrading);
    book::amend(|ledger| ledger.operation = displaced).await?;
    Err(problem.during("the uninstall has stopped, with the node intact"))
}
