//! What the verbs do for GPUs beyond their recipes: refuse early, wait for them, and report.

use std::path::Path;
use std::time::Duration;

use cluster::{Node, NodeClient};
use model::config::Config;
use model::health::Health;
use model::ledger::{Entry, Origin};
use model::nvidia::inventory::Plugin;
use model::nvidia::{self, Found};
use model::plan::{self, Change};
use model::resource::Id;
use model::{ErrorKind, Problem, Result, paths, recipes};
use tokio::time::{sleep, timeout};

use crate::machine::Machine;
use crate::observe::REGISTRATION;
use crate::saved_config;
use crate::session::Session;

const WITHOUT_GPUS: &str = "the node has joined without its GPUs";

/// Comes before a join registers or installs anything.
pub fn check(session: &Session, config: &Config) -> Result<()> {
    let Some(wanted) = config.nvidia else { return Ok(()) };
    let before = session.machine.book.read(saved_config::accepted);
    // Trouble that has come since must not keep `init` from its other work.
    if before.is_some_and(|before| before.nvidia == config.nvidia) {
        return Ok(());
    }
    let (setup, found) = (session.inputs.gpu_setup(wanted)?, &session.inputs.facts.nvidia);
    if cfg!(target_feature = "crt-static") && !host::embedded::has_gpu_helper() {
        return Err(Problem::new(
            "this nodegraft cannot offer GPUs to pods",
            "it is a static build without the GPU helper",
            "Use one that `make dist` has built.",
        ));
    }
    match (setup.choice.filter(|_| !found.ours), found.foreign_driver()) {
        (Some(choice), _) => tracing::info!(
            "found {} NVIDIA GPUs, and chose the driver {choice}; its licence is at {}",
            found.cards.len(),
            nvidia::LICENCE
        ),
        (None, Some(version)) => tracing::info!("keeping the NVIDIA driver {version}"),
        (None, None) => {}
    }
    Ok(())
}

async fn look_again(machine: &Machine) -> Found {
    let found = host::nvidia::find().await;
    machine.book.read(|ledger| found.owned_as_in(ledger))
}

/// A join's pass. The machine is a node even if its GPUs fail, and repair goes on with those.
pub async fn converge(session: &mut Session, changes: &[Change]) -> Result<()> {
    if session.config()?.nvidia.is_none() {
        return session.converge(changes).await;
    }
    let mut outcome = session.carry_out(changes).await?;
    let mut of_the_node = changes.iter().filter(|change| !is_for_gpus(change));
    if let Some(lack) = of_the_node.find(|change| !outcome.settled.contains(&change.id))
        && let Some(problem) = outcome.failures.remove(&lack.id).or(outcome.first_failure.clone())
    {
        return Err(problem);
    }
    session.check_restarted_kubelet(&outcome.done).await?;
    session.accept().await?;
    match outcome.first_failure {
        // The settings stand, so nothing is to be rolled back.
        Some(problem) => Err(problem.during(WITHOUT_GPUS).with_kind(ErrorKind::Other)),
        None => second_pass(session).await,
    }
}

fn is_for_gpus(change: &Change) -> bool {
    change.resource.as_ref().is_some_and(recipes::is_for_gpus)
}

/// The driver's exact version and the GPUs' labels are known only after a first pass.
async fn second_pass(session: &mut Session) -> Result<()> {
    session.inputs.facts.nvidia = look_again(&session.machine).await;
    if let Some(member) = session.machine.membership.as_mut().filter(|one| one.sight.is_ok())
        && let Ok(node) = timeout(REGISTRATION, member.api.watch(|news| news.is_ok())).await
    {
        member.sight = Ok(Some(node));
    }
    let mut changes = session.plan().await?;
    plan::keep_only(&mut changes, is_for_gpus);
    session.converge(&changes).await
}

/// Gives the Node once it offers GPUs, or `None` if it is not going to for a known, harmless reason.
pub async fn await_offer(api: &NodeClient, found: &Found, limit: Duration) -> Result<Option<Node>> {
    let findings = nvidia::findings(found);
    if let Some(outage) = findings.outage {
        return Err(outage.during(WITHOUT_GPUS));
    }
    let complaints = findings.problems().chain(findings.warnings.clone());
    complaints.for_each(|problem| tracing::warn!("{}", problem.one_line()));
    let offers = found.inventory.as_ref().is_some_and(|all| {
        matches!(all.plugin, Plugin::Waiting | Plugin::Serving)
            && all.gpus.iter().any(|gpu| all.is_usable(gpu))
    });
    if findings.reboot.is_some() || !offers {
        return Ok(None);
    }
    let has_any = |node: &Node| node.allocatable.get(nvidia::RESOURCE).is_some_and(|n| n != "0");
    timeout(limit, api.watch(|news| news.is_ok_and(has_any))).await.map(Some).map_err(|_| {
        Problem::new(
            format!("the node does not offer {} after {} s", nvidia::RESOURCE, limit.as_secs()),
            "kubelet has not reported the GPUs that the service has found",
            "See `journalctl -u nodegraft-gpu -u kubelet`.",
        )
    })
}

pub async fn report(session: &Session, health: &mut Health) {
    if session.inputs.config.as_ref().is_none_or(|config| config.nvidia.is_none()) {
        return;
    }
    let found = match health.repaired.is_empty() {
        true => session.inputs.facts.nvidia.clone(),
        false => look_again(&session.machine).await,
    };
    let findings = nvidia::findings(&found);
    health.problems.extend(findings.problems());
    health.warnings.extend(findings.warnings);
    health.gpus = found.inventory.map(|all| all.gpus).unwrap_or_default();
}

/// kubelet fails for good each GPU pod that it sees before the plugin has registered. It sees no
/// pod without its token, so the token waits.
pub async fn await_gpu_plugin() {
    let is_waiting = || host::nvidia::inventory().is_some_and(|all| all.plugin == Plugin::Waiting);
    let caller =
        || std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id()));
    if !is_waiting() || !caller().is_ok_and(|program| program == Path::new(paths::KUBELET)) {
        return;
    }
    let registered = async {
        while is_waiting() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    let _ = timeout(Duration::from_secs(30), registered).await;
}

/// It is tried once in each boot, which the ledger has as the source.
pub fn has_tried_eviction(machine: &Machine, id: &Id) -> bool {
    let tried = machine.book.read(|ledger| ledger.entries.get(id)?.source.clone());
    tried == Some(host::nvidia::boot_id())
}

pub async fn evict_nouveau(machine: &Machine, id: &Id, recipe: &str) -> Result<()> {
    let claim = async |source| {
        let entry = Entry { source, ..Entry::new(recipe, Origin::Absent) };
        machine.book.update(|ledger| ledger.claim(id.clone(), entry)).await
    };
    claim(None).await?;
    host::kernel::rebuild_initramfs().await?;
    host::nvidia::unload_nouveau().await;
    claim(Some(host::nvidia::boot_id())).await
}
