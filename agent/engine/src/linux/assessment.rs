//! The end of each reconcile: the health checks, and the Events that follow from them.

use cluster::{Node, Readiness};
use host::firewall::owners_tables;
use jiff::Timestamp;
use model::Result;
use model::autonomy::HOLD_PODS_FOR;
use model::components::{overlay, pod_network};
use model::group::NODE_STATE;
use model::health::{DAEMON_CHECK, Health, State};
use model::repair::History;
use model::resource::Kind;
use tokio::time::timeout;

use super::node_state;
use super::platform::LinuxNode;
use crate::health::daemon_report::DaemonReport;
use crate::health::self_test::{self, Subject};
use crate::health::{NodeView, checks, events};
use crate::state::{API_TIMEOUT, ClusterAccess, StateDir};

/// With a `history`, the caller holds the converge lock, and the cluster is told.
pub async fn assess(
    node: &LinuxNode,
    health: &mut Health,
    history: Option<&mut History>,
) -> Result<()> {
    let state = StateDir::system();
    let access = node.backend.access()?;
    let tables = owners_tables().await;
    if history.is_some()
        && should_run_pods(health, access)
        && let Some(subject) = Subject::under(&tables, &node.inputs, &access.api)
    {
        health.problems.extend(Box::pin(self_test::repeat(&subject)).await.err());
    }
    let mut view = NodeView::of(node, &tables, !health.repaired.is_empty()).await?;
    let pending_taints = if history.is_some() {
        state.record_seen_taints(&access.snapshot)?
    } else {
        // Not under the lock, since a daemon that looks stuck may then be waiting for this process.
        view.daemon_failure = DaemonReport::of_running_daemon()
            .await
            .and_then(|report| report.findings.problem_of(DAEMON_CHECK).cloned());
        state.pending_taints(&access.snapshot)
    };
    health.drift.extend(pending_taints.drift(access.node_name()));
    add_crashes(health).await;
    checks::judge(&view, health);

    if let Some(history) = history {
        events::queue(history, health, Timestamp::now());
        let settings = node.inputs.firewall_settings().unwrap_or_default();
        let is_enforcing = view.firewall.is_some_and(|status| status.is_enforcing());
        let marks = [
            (overlay::ANNOTATION, !node.config()?.hubs.is_empty()),
            (pod_network::ENFORCES_POLICY, is_enforcing && settings.pod_cidr.is_some()),
            (pod_network::DEFAULT_DENY, settings.default_deny),
            (pod_network::HAS_POD_GROUPS, !settings.pod_groups.is_empty()),
        ];
        let mut wanted = marks.map(|(key, is_set)| (key, is_set.then(|| "true".into()))).to_vec();
        let hold = node.config()?.autonomy.map(|autonomy| autonomy.hold_pods_for.as_secs());
        wanted.push((HOLD_PODS_FOR, hold.map(|seconds| seconds.to_string())));
        let node_state = node_state::of(node)?;
        health.needs_reboot = Some(!node_state.reboot_needed.is_empty());
        // What is on trial is not the node's state yet.
        if health.state == State::Joined && !node.inputs.facts.agent_is_unconfirmed {
            wanted.push((NODE_STATE, Some(node_state.annotation())));
        }
        mark_node(access, wanted).await;
        send_events(access, history).await;
    }
    Ok(())
}

/// Otherwise the self-test would only repeat what is known, in less useful words.
fn should_run_pods(health: &Health, access: &ClusterAccess) -> bool {
    let is_up = |node: &Node| matches!(node.readiness, Readiness::Ready | Readiness::LacksNetwork);
    health.state == State::Joined
        && health.drift.is_empty()
        && access.node().is_some_and(is_up)
        && StateDir::system().retirement().is_none()
}

/// A service may exit only after it has passed for started, so that no repair has seen why. Its own
/// error goes first, since it explains the others.
async fn add_crashes(health: &mut Health) {
    for step in health.drift.iter().filter(|step| step.kind == Kind::Unit.to_string()) {
        if let Some(crash) = host::units::crash_of(&step.name).await
            && !health.problems.iter().any(|known| known.cause == crash.cause)
        {
            health.problems.insert(0, crash);
        }
    }
}

/// Sets or removes each annotation. They tell `remove --node`, the hubs and the NodeGroup controller
/// about the node, even when the hub's records are lost.
async fn mark_node(access: &ClusterAccess, mut changes: Vec<(&str, Option<String>)>) {
    let Some(node) = access.node() else { return };
    changes.retain(|(key, value)| node.annotations.get(*key) != value.as_ref());
    if changes.is_empty() {
        return;
    }
    let annotated = timeout(API_TIMEOUT, access.api.annotate(&changes)).await;
    if let Ok(Err(problem)) = annotated {
        tracing::debug!("{}", problem.one_line());
    }
}

/// What cannot be sent now stays in the history for the next reconcile.
async fn send_events(access: &ClusterAccess, history: &mut History) {
    if access.node().is_none() {
        return;
    }
    let send = async {
        while let Some(event) = history.unsent.first() {
            access.api.post(event).await?;
            history.unsent.remove(0);
        }
        Result::<()>::Ok(())
    };
    if let Ok(Err(problem)) = timeout(2 * API_TIMEOUT, send).await {
        tracing::debug!("{}", problem.one_line());
    }
}
