//! The steps of one repair of a joined node: remove its drift, take up an edit, follow the cluster,
//! and stay enrolled.

use std::collections::BTreeSet;
use std::time::Duration;

use model::config::RepairMode;
use model::health::{Health, State};
use model::ledger::Ledger;
use model::repair::History;
use model::resource::Id;
use model::{Problem, Result, components, paths};

use super::accounting::{self, Services};
use super::edit::{Edit, last_good_holds};
use super::steps::{Caller, Metrics, RepairReport, RepairSteps};
use crate::discover::Mode;
use crate::ops::platform::Node;
use crate::ops::{cordon, edits};
use crate::reconcile::{Backoff, OnRefusal, Policy, Reconciler, Scope, Target};
use crate::resources::Backend;
use crate::state::{ConvergeLock, StateDir, not_joined, unfinished};

/// The daemon gives one change this long, so that a stuck one does not keep the others waiting.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(120);

/// Does nothing, and fails, unless the ledger is as `when` wants it.
pub async fn repair_node(
    platform: &impl RepairSteps,
    caller: &Caller,
    when: fn(&Ledger) -> bool,
    report: &mut RepairReport,
) -> Result<()> {
    let state = platform.state();
    let mut ledger = state.open_ledger()?;
    ledger.read(|ledger| check_state(state, ledger, when, &mut report.health))?;
    let mut lock = None;
    if let Some(holder) = caller.holder() {
        ledger = lock.insert(state.lock_converge(holder).await?).ledger.clone();
        ledger.read(|ledger| check_state(state, ledger, when, &mut report.health))?;
    }
    let snapshot = match caller {
        Caller::Daemon(snapshot) => snapshot.as_deref().cloned(),
        _ => None,
    };
    let mode = if lock.is_some() { Mode::Real } else { Mode::DryRun };
    let mut node = platform.load_saved(ledger, snapshot, mode).await?;
    if lock.is_some() {
        platform.stop_if_copy(&node).await?;
    }
    let mut history = state.history();
    if matches!(caller, Caller::Operator) {
        history.start_over();
        node = platform.await_registration(node).await?;
    }

    let mut repair = RepairLoop {
        platform,
        caller,
        lock: lock.as_ref(),
        node,
        history,
        report,
        may_register: true,
    };
    let outcome = repair.run().await;
    repair.noted(outcome);
    let RepairLoop { node, mut history, .. } = repair;
    if lock.is_some() {
        let assessed = platform.assess(&node, &mut report.health, Some(&mut history)).await;
        state.save_history(&history).and(assessed)?;
    } else {
        platform.assess(&node, &mut report.health, None).await?;
    }
    report.totals = history.totals;
    Ok(())
}

fn check_state(
    state: &StateDir,
    ledger: &Ledger,
    when: fn(&Ledger) -> bool,
    health: &mut Health,
) -> Result<()> {
    *health = Health::of(ledger);
    if when(ledger) {
        return Ok(());
    }
    Err(match &ledger.operation {
        Some(operation) => unfinished(operation),
        None => state.retirement().unwrap_or_else(not_joined),
    })
}

/// How much of the drift a reconcile may remove.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RepairScope {
    ReportOnly,
    /// Only what a new enrolment or a new address of the API server changes.
    Overlay,
    /// All that does not keep recurring.
    Drift,
    /// All of it: the inputs have changed, so nothing counts as recurring.
    NewInputs,
}

struct RepairLoop<'a, P: RepairSteps> {
    platform: &'a P,
    caller: &'a Caller,
    /// `None` for a caller that only reads.
    lock: Option<&'a ConvergeLock>,
    /// The inputs in force. A step that finds new ones replaces the whole.
    node: Node<P>,
    history: History,
    report: &'a mut RepairReport,
    /// Whether kubelet may be restarted to register a missing Node.
    may_register: bool,
}

impl<P: RepairSteps> RepairLoop<'_, P> {
    async fn run(&mut self) -> Result<()> {
        let state = self.platform.state();
        if self.lock.is_some() {
            self.obey_removal().await;
        }
        let found = Edit::find(self.platform, &self.node).map_err(last_good_holds);
        let mut edit = self.noted(found).flatten();
        if self.report.health.state != State::Joined {
            edit = None;
        }
        let stated = edit.as_ref().map_or(self.node.config()?, |edit| &edit.config);
        let mode = stated.repair;
        let paused_until = state.paused_until(self.platform.now());
        let metrics = stated.metrics;
        self.report.health.repair_mode = mode;
        self.report.health.paused_until = paused_until;

        // Credentials are renewed in every mode, and through a pause.
        let renews = self.lock.is_some() && state.retirement().is_none();
        let is_restrained = mode != RepairMode::Auto || paused_until.is_some();
        let acts = renews && !(self.caller.is_daemon() && is_restrained);

        if acts {
            let finished = self.platform.finish_adoption(&self.node).await;
            self.noted(finished);
            // An edit may bring a fresh token, and is taken up next.
            let restored = self.restore_client_cert(edit.is_none()).await;
            self.noted(restored);
            let repaired = self.repair(edit).await;
            self.noted(repaired);
        } else if !(self.caller.is_daemon() && mode == RepairMode::Disabled) {
            let looked = self.look(edit).await;
            self.noted(looked);
        }
        self.report.health.problems.extend(self.platform.expired_client_cert(&self.node));
        if renews {
            self.renew(acts).await;
        }
        self.report.health.warnings.extend(self.node.backend.ledger().read(cordon::warning));
        self.report.metrics = Some(Metrics { listen: self.node.inputs.metrics_address(metrics) });
        self.report.due = self.platform.enrolment_due(&self.node);
        Ok(())
    }

    fn noted<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|problem| self.report.health.problems.push(problem)).ok()
    }

    /// In every mode, and through a pause: a removal is an administrator's order.
    async fn obey_removal(&mut self) {
        let obeyed = async {
            if self.platform.state().retirement().is_none() {
                self.platform.check_removal(&self.node).await?;
            }
            match self.platform.state().retirement() {
                Some(_) => self.platform.keep_out().await,
                None => Ok(()),
            }
        };
        let obeyed = obeyed.await;
        self.may_register = self.noted(obeyed).is_some();
    }

    /// Puts back a lost client certificate, or gets a new one while the token lasts.
    async fn restore_client_cert(&mut self, may_ask: bool) -> Result<()> {
        if may_ask && self.platform.expired_client_cert(&self.node).is_some() {
            self.node = self.platform.rediscover(&self.node, self.node.config()?).await?;
        }
        self.platform.install_client_cert(&self.node).await.map(drop)
    }

    /// The node with the edit, if there is one that may be tried.
    async fn checked(&mut self, edit: Option<Edit>) -> Option<(Edit, Node<P>)> {
        let edit = edit?;
        let checked = edit.check(&self.node, &self.history, self.platform.now()).await;
        Some((edit, self.noted(checked)?))
    }

    async fn look(&mut self, edit: Option<Edit>) -> Result<()> {
        let mut node = self.node.clone();
        if let Some((edit, edited)) = self.checked(edit).await {
            if !edit.config.same_cluster_access(node.config()?) {
                self.report.health.warnings.push(Problem::new(
                    format!("an edit of {} is not in force", paths::CONFIG),
                    "it changes the cluster, the identity, the overlay or the proxy, and has not been applied",
                    "`nodegraft init` applies it, or says why not.",
                ));
            }
            node = edited;
        }
        self.reconcile(&node, RepairScope::ReportOnly, None).await.map(drop)
    }

    /// The last good inputs are reconciled first, since that needs no network and gives an edit a
    /// working node to be judged on.
    async fn repair(&mut self, edit: Option<Edit>) -> Result<()> {
        let last_good = self.node.clone();
        let Some((edit, mut edited)) = self.checked(edit).await else {
            self.reconcile(&last_good, RepairScope::Drift, None).await?;
            return self.commit().await;
        };
        let needs_discovery = !edit.config.same_cluster_access(last_good.config()?);
        let held = if needs_discovery { None } else { self.platform.held_for_edit().await };
        let before = self.reconcile(&last_good, RepairScope::Drift, held).await?;
        if needs_discovery {
            edited = self.platform.rediscover(&edited, &edit.config).await.map_err(|problem| {
                last_good_holds(
                    problem.during(format!("cannot apply the edit of {}", paths::CONFIG)),
                )
            })?;
            self.platform.install_client_cert(&edited).await?;
        }
        tracing::info!("applying the edited settings");
        let problem = match self.reconcile(&edited, RepairScope::NewInputs, None).await? {
            Services::Up => {
                self.node = edited;
                return self.commit().await;
            }
            Services::Failed(breakdown) if !matches!(before, Services::Failed(_)) => {
                self.report.health.problems.retain(|problem| *problem != breakdown);
                edit.reject(breakdown, &mut self.history)
            }
            Services::Failed(_) | Services::NotTried => {
                edit.postpone(&mut self.history, self.platform.now())
            }
        };
        self.report.health.problems.push(problem);
        self.reconcile(&last_good, RepairScope::NewInputs, None).await.map(drop)
    }

    async fn commit(&self) -> Result<()> {
        let Some(lock) = self.lock else { return Ok(()) };
        Reconciler::new(&self.node.backend)
            .commit(lock, self.platform.state(), &self.node.inputs)
            .await
    }

    async fn renew(&mut self, acts: bool) {
        let renewed = self.platform.renew_client_cert(&self.node, &mut self.history).await;
        if let Some(node) = self.noted(renewed).flatten() {
            self.node = node;
        }
        let scope = if acts { RepairScope::NewInputs } else { RepairScope::Overlay };
        let followed = self.follow_cluster(scope).await;
        self.noted(followed);
        let enrolled = self.stay_enrolled(scope).await;
        self.noted(enrolled);
        if let Some(lock) = self.lock {
            let settled = cordon::settle(self.platform, lock).await;
            self.noted(settled);
        }
    }

    async fn follow_cluster(&mut self, scope: RepairScope) -> Result<()> {
        let changed = self.platform.changed_connection(&self.node, &mut self.history).await?;
        let (Some(mut connection), Some(cluster)) = (changed, &self.node.inputs.cluster) else {
            return Ok(());
        };
        let known = &cluster.connection;
        // The tunnel follows in every mode. A new CA restarts kubelet, and so is a repair.
        if scope == RepairScope::Overlay && connection.ca != known.ca {
            connection.ca.clone_from(&known.ca);
            self.history.ca_is_pending = true;
            self.report.health.problems.push(Problem::new(
                "the cluster's CA has changed",
                "repair is paused or only reports, so kubelet has the old one",
                "Run `nodegraft repair`.",
            ));
        }
        if connection == *known {
            return Ok(());
        }
        let node = self.platform.with_connection(&self.node, connection)?;
        components::desire(&node.inputs)?;
        tracing::info!("the cluster's CA or its endpoint's addresses have changed");
        self.node = node.clone();
        self.reconcile(&node, scope, None).await.map(drop)
    }

    async fn stay_enrolled(&mut self, scope: RepairScope) -> Result<()> {
        let renewed = self.platform.renew_enrolment(&self.node).await;
        let renewed =
            renewed.map_err(|problem| problem.during("cannot renew the overlay's enrolment"));
        let Some(node) = renewed? else { return Ok(()) };
        self.node = node.clone();
        self.reconcile(&node, scope, None).await.map(drop)
    }

    async fn reconcile(
        &mut self,
        node: &Node<P>,
        scope: RepairScope,
        held: Option<Id>,
    ) -> Result<Services> {
        let reconciler = Reconciler::new(&node.backend);
        let policy = edits::keep(self.platform.state(), &node.inputs, self.policy(scope, held));
        let plan = reconciler.plan(Target::Node(&node.inputs), &policy).await?;
        self.report.watched = self.platform.watched_paths(node, &plan.desired);
        let lock = match self.lock {
            Some(lock) if scope != RepairScope::ReportOnly => lock,
            _ => {
                accounting::record_plan(&plan, &self.history, &mut self.report.health);
                return Ok(Services::NotTried);
            }
        };
        let outcome = reconciler.apply(lock, &plan).await?;
        accounting::record_outcome(&plan, &outcome, &mut self.history, &mut self.report.health);
        if scope == RepairScope::Drift {
            accounting::count_repairs(&outcome, &mut self.history, self.platform.now());
        }
        Ok(Services::after(&plan, &outcome))
    }

    fn policy(&self, scope: RepairScope, held: Option<Id>) -> Policy<'_> {
        let mut policy = Policy {
            held: BTreeSet::from_iter(held),
            on_refusal: OnRefusal::Defer,
            ..Policy::default()
        };
        if scope == RepairScope::Overlay {
            policy.scope = Scope::Components(components::OVERLAY_COMPONENTS);
        }
        if scope != RepairScope::NewInputs {
            policy.backoff = Some(Backoff { history: &self.history, now: self.platform.now() });
        }
        if !self.may_register {
            policy.no_restart.insert(Id::unit(paths::KUBELET_UNIT));
        }
        if self.caller.is_daemon() {
            policy.change_timeout = Some(CHANGE_TIMEOUT);
        }
        policy
    }
}
