//! `init`: everything, up to a running kubelet.

use std::sync::Arc;

use identity::Intent;
use model::config::{Config, Overrides};
use model::ledger::{Ledger, Operation};
use model::plan::{Change, Step};
use model::resource::{Id, Kind};
use model::{ErrorKind, Problem, Result, paths};

use super::platform::{Node, Platform};
use super::{edits, switch};
use crate::discover::{Discovered, Mode};
use crate::reconcile::{Failure, OnRefusal, Plan, Policy, Reconciler, Report, Scope, Target};
use crate::resources::Backend;
use crate::state::{ConvergeLock, LedgerStore, saved_config, unfinished};

const HOLDER: &str = "nodegraft init";

/// What starts a service, or needs one that runs.
const RUNTIME_KINDS: &[Kind] =
    &[Kind::Unit, Kind::Autostart, Kind::Image, Kind::Label, Kind::Tunnel];

pub trait JoinSteps: Platform {
    /// Unless it is a dry run, this registers the machine and enrols it, and changes nothing else.
    async fn discover_node(
        &self,
        config: &Config,
        intent: Intent,
        ledger: Arc<LedgerStore>,
        mode: Mode,
    ) -> Result<Node<Self>>;

    /// Looks again at what only the optional components, once they run, can tell.
    async fn refresh_optional(&self, node: &Node<Self>) -> Result<Node<Self>>;

    /// Enters into the ledger what another tool has installed, so that an uninstall removes it.
    async fn begin_adoption(&self, node: &Node<Self>) -> Result<()>;

    /// Removes what only that tool needed.
    async fn finish_adoption(&self, node: &Node<Self>) -> Result<()>;

    fn adoption_removals(&self, node: &Node<Self>) -> Vec<Change>;

    /// Gives kubelet the discovered client certificate. Says whether that is a new one, for which a
    /// restart is now owed.
    async fn install_client_cert(&self, node: &Node<Self>) -> Result<bool>;

    /// Lets the machine's other software use the node's AWS credentials, where that is configured.
    async fn share_credentials(&self, node: &Node<Self>) -> Result<()>;

    /// Takes back the mark that `remove --node` has left on the Node. The daemon records the removal instead.
    async fn clear_removal_mark(&self, node: &Node<Self>) -> Result<()>;
}

/// A machine whose reconcile has succeeded. The converge lock is free again.
pub struct Joined<B> {
    pub node: Discovered<B>,
    pub changes: Vec<Change>,
}

pub struct Preview {
    pub config: Config,
    /// The machine has no name yet, and gets one by using an activation, or has no certificate yet.
    pub lacks_identity: bool,
    pub changes: Vec<Change>,
    /// What only an administrator can add to the Node.
    pub taints: Vec<Step>,
    /// The components that cannot be planned before that, each with what it waits for.
    pub pending: Vec<(&'static str, &'static str)>,
}

pub async fn join<P: JoinSteps>(
    platform: &P,
    config: &Config,
    intent: Intent,
) -> Result<Joined<P::Backend>> {
    let state = platform.state();
    let _driver = state.lock_driver(HOLDER).await?;
    match state.ledger()?.operation {
        // An upgrade cannot end while the identity does not work.
        Some(Operation::Upgrading(_)) if intent != Intent::Unstated => {}
        Some(other) => return Err(unfinished(&other)),
        None => {}
    }
    let joined = resume(platform, config, intent).await?;
    if intent == Intent::New {
        state.update_ledger(|ledger| ledger.operation = None).await?;
    }
    Ok(joined)
}

/// The caller holds the driver lock.
pub(super) async fn resume<P: JoinSteps>(
    platform: &P,
    config: &Config,
    intent: Intent,
) -> Result<Joined<P::Backend>> {
    let lock = platform.state().lock_converge(HOLDER).await?;
    let node = discover(platform, config, intent, lock.ledger.clone(), Mode::Real).await?;
    let plan = prepare(platform, &node, Scope::All).await?;
    platform.share_credentials(&node).await?;
    let last_good = node_to_go_back_to(platform, &lock, &node).await;

    let reconciler = Reconciler::new(&node.backend);
    let report = reconciler.apply(&lock, &plan).await?;
    let is_breakdown = |failure: &&Failure| {
        failure.optional.is_none() && failure.problem.kind == ErrorKind::UnitFailed
    };
    if let (Some(breakdown), Some(earlier)) = (report.failures.iter().find(is_breakdown), last_good)
    {
        let why = breakdown.problem.clone();
        return Err(roll_back(platform, &lock, &node, earlier, plan.changes(), why).await);
    }
    report.check_required()?;
    reconciler.commit(&lock, platform.state(), &node.inputs).await?;
    check_optional(&report)?;

    let changes = plan.changes().to_vec();
    let has_optional = plan.desired.resources.iter().any(|resource| resource.optional.is_some());
    let node = if has_optional { finish_optional(platform, &lock, &node).await? } else { node };
    platform.finish_adoption(&node).await?;
    Ok(Joined { node, changes })
}

/// All of a join but what starts a service or needs one. Gives what it has changed.
pub async fn configure(
    platform: &impl JoinSteps,
    config: &Config,
    intent: Intent,
) -> Result<Vec<Change>> {
    let _driver = platform.state().lock_idle_driver(HOLDER).await?;
    let lock = platform.state().lock_converge(HOLDER).await?;
    let node = discover(platform, config, intent, lock.ledger.clone(), Mode::Real).await?;
    let plan = prepare(platform, &node, Scope::WithoutKinds(RUNTIME_KINDS)).await?;
    let report = Reconciler::new(&node.backend).apply(&lock, &plan).await?;
    report.check_all()?;
    Ok(report.applied)
}

/// What [`join`] would do. It asks AWS and the cluster, but registers nothing and writes nothing.
pub async fn preview(
    platform: &impl JoinSteps,
    config: &Config,
    intent: Intent,
) -> Result<Preview> {
    let state = platform.state();
    let node = discover(platform, config, intent, state.open_ledger()?, Mode::DryRun).await?;
    let policy = Policy { on_refusal: OnRefusal::Defer, ..Policy::default() };
    let plan = Reconciler::new(&node.backend).plan(Target::Node(&node.inputs), &policy).await?;
    for refusal in plan.refusals.values() {
        tracing::warn!("{}", refusal.one_line());
    }
    if let Some(failure) = plan.unobserved.first() {
        return Err(failure.problem.clone());
    }
    let snapshot = node.backend.node_snapshot();
    let mut taints = Vec::new();
    if let Some(snapshot) = snapshot {
        let before = node.backend.ledger().read(saved_config::last_known_good);
        taints =
            state.taints_after_edit(before.as_ref(), config, snapshot).drift(node.node_name()?);
    }
    Ok(Preview {
        config: config.clone(),
        lacks_identity: snapshot.is_none(),
        changes: [plan.drift, platform.adoption_removals(&node)].concat(),
        taints,
        pending: plan.desired.pending,
    })
}

async fn discover<P: JoinSteps>(
    platform: &P,
    config: &Config,
    intent: Intent,
    ledger: Arc<LedgerStore>,
    mode: Mode,
) -> Result<Node<P>> {
    let node = platform.discover_node(config, intent, ledger, mode).await?;
    node.backend.check_settings(&node.inputs)?;
    node.backend.check_pods_survive(&node.inputs).await?;
    Ok(node)
}

/// Plans, and once preflight has passed, makes the changes that the plan builds on.
async fn prepare<'a, P: JoinSteps>(
    platform: &P,
    node: &'a Node<P>,
    scope: Scope,
) -> Result<Plan<'a>> {
    platform.begin_adoption(node).await?;
    let reconciler = Reconciler::new(&node.backend);
    let policy = policy(platform, node, scope);
    let mut plan = reconciler.plan(Target::Node(&node.inputs), &policy).await?;
    if platform.install_client_cert(node).await? {
        plan = reconciler.plan(Target::Node(&node.inputs), &policy).await?;
    }
    // A node whose reconcile fails in part has joined again all the same, so this comes first.
    platform.clear_removal_mark(node).await?;
    let state = platform.state();
    if platform.in_daemon() {
        // The daemon finishes a join, but never takes a removal back.
        state.check_not_retired()?;
    } else {
        let mut history = state.history();
        history.start_over();
        state.save_history(&history)?;
        state.clear_retirement()?;
    }
    Ok(plan)
}

fn policy<P: Platform>(platform: &P, node: &Node<P>, scope: Scope) -> Policy<'static> {
    // A first join waits for the Node to be Ready, which says more.
    let policy = Policy { scope, skip_verify: node.inputs.first_join, ..Policy::default() };
    if platform.in_daemon() { edits::keep(platform.state(), &node.inputs, policy) } else { policy }
}

/// The machine is a node even if an optional component fails, and repair goes on with that.
fn check_optional(report: &Report) -> Result<()> {
    let Some(failure) = report.failures.first() else { return Ok(()) };
    let lacking = failure.optional.unwrap_or("optional components");
    let problem =
        failure.problem.clone().during(format!("the node has joined without its {lacking}"));
    Err(problem.with_kind(ErrorKind::Other))
}

/// Some of their resources depend on facts that exist only once the others are in place.
async fn finish_optional<P: JoinSteps>(
    platform: &P,
    lock: &ConvergeLock,
    node: &Node<P>,
) -> Result<Node<P>> {
    let node = platform.refresh_optional(node).await?;
    let policy =
        Policy { on_refusal: OnRefusal::Defer, ..policy(platform, &node, Scope::Optional) };
    let reconciler = Reconciler::new(&node.backend);
    check_optional(&reconciler.run(lock, Target::Node(&node.inputs), &policy).await?)?;
    Ok(node)
}

/// `None` if the settings are the same, or if the node has another name and so is a new one.
async fn node_to_go_back_to<P: Platform>(
    platform: &P,
    lock: &ConvergeLock,
    node: &Node<P>,
) -> Option<Result<Node<P>>> {
    let ledger = lock.ledger.read(Ledger::clone);
    let pins = ledger.pins()?;
    let before = saved_config::last_known_good(&ledger)?;
    let after = node.inputs.config.as_ref()?;
    let is_edit = !before.same_source(after)
        || pins.containerd_fragments != node.inputs.facts.containerd_fragments;
    if !is_edit || ledger.profile.as_ref()?.node_name != node.node_name().ok()? {
        return None;
    }
    if before.same_cluster_access(after) && ledger.profile == node.inputs.profile {
        return Some(node.pinned_to(&pins));
    }
    // The earlier settings come with their own credentials, proxy and hubs.
    Some(platform.load_saved(lock.ledger.clone(), None, Mode::DryRun).await)
}

/// Takes back new settings that kubelet or containerd does not start with.
async fn roll_back<P: Platform>(
    platform: &P,
    lock: &ConvergeLock,
    node: &Node<P>,
    earlier: Result<Node<P>>,
    made: &[Change],
    why: Problem,
) -> Problem {
    tracing::warn!("going back to the last good settings, because {}", why.what);
    let go_back = async {
        let earlier = earlier?;
        let mut policy = switch::policy();
        // A file that its owner has edited in place stays as it is, and is reported.
        let saved = [Id::file(paths::CONFIG), Id::file(Overrides::PATH)];
        if !made.iter().any(|change| saved.contains(&change.id)) {
            policy = edits::keep(platform.state(), &earlier.inputs, policy);
        }
        switch::to(platform.state(), lock, &earlier, Some(&node.inputs), policy).await
    };
    match go_back.await {
        Ok(()) => why
            .during("the new settings failed, and were rolled back")
            .fixed_by("The node runs as before. Correct the settings, and run the command again."),
        Err(second) => why
            .during("the new settings failed, and so did the rollback")
            .and_rollback_failed(&second),
    }
}
