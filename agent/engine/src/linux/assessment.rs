//! The end of each reconcile: the health checks, and the Events that follow from them.

use jiff::Timestamp;
use model::Result;
use model::components::overlay::ANNOTATION;
use model::health::{DAEMON_CHECK, Health};
use model::repair::History;
use tokio::time::timeout;

use super::platform::LinuxNode;
use crate::health::daemon_report::DaemonReport;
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
    let mut view = NodeView::of(node, !health.repaired.is_empty()).await?;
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
    checks::judge(&view, health);

    if let Some(history) = history {
        events::queue(history, health, Timestamp::now());
        mark_overlay(access, !node.config()?.hubs.is_empty()).await;
        send_events(access, history).await;
    }
    Ok(())
}

/// Tells `remove --node` and the hubs that the node is in the overlay, even when the hub's records
/// are lost.
async fn mark_overlay(access: &ClusterAccess, has_overlay: bool) {
    let Some(node) = access.node() else { return };
    if node.annotations.contains_key(ANNOTATION) == has_overlay {
        return;
    }
    let value = if has_overlay { Some("true".to_owned()) } else { None };
    let annotated = timeout(API_TIMEOUT, access.api.annotate(&[(ANNOTATION, value)])).await;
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
