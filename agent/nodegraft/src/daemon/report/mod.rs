//! Keeps the report for `nodegraft nodes` on the Node. It is written only when it has changed.

mod findings;
mod paths;
mod rate_limit;

use std::path::Path;
use std::time::Duration;

use cluster::node_report::{NodeReport, REPORT};
use engine::health::running_overlay;
use engine::state::{API_TIMEOUT, StateDir};
use jiff::Timestamp;
use model::paths::OVERLAY_ENROLMENT;
use overlay::control::Status;
use tokio::time::{sleep, timeout};

use self::paths::PathMemory;
use self::rate_limit::RateLimit;
use super::backoff::MAX_DELAY;
use super::publish::is_being_joined;
use super::shared::Shared;

/// A new path goes by relay until a probe has been answered, which takes less than this.
const SETTLING: Duration = Duration::from_secs(3);
/// A stop must not wait long for an API server that is away.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn publish(shared: &Shared) {
    let mut stopping = shared.stopping.subscribe();
    tokio::select! {
        () = keep_current(shared) => {}
        _ = stopping.wait_for(|is_stopping| *is_stopping) => {}
    }
    if let Some(report) = on_node(shared) {
        let stopped = NodeReport { stopped: Some(Timestamp::now()), ..report.unwrap_or_default() };
        write(&stopped).await;
    }
    shared.stop_is_reported.notify_one();
}

/// Has the worker say on the Node that the daemon stops. Otherwise only its missing heartbeat would
/// tell, many minutes later.
pub async fn announce_stop(shared: &Shared) {
    shared.stopping.send_replace(true);
    let _ = timeout(STOP_TIMEOUT, shared.stop_is_reported.notified()).await;
}

/// The first reconcile may take long, as it does after a reboot.
async fn withdraw_stop(shared: &Shared) {
    let _ = shared.node.subscribe().wait_for(|node| matches!(node, Some(Ok(Some(_))))).await;
    if let Some(report) = on_node(shared).flatten().filter(|report| report.stopped.is_some()) {
        write(&NodeReport { stopped: None, ..report }).await;
    }
}

/// `None` while the Node cannot be seen.
fn on_node(shared: &Shared) -> Option<Option<NodeReport>> {
    let Some(Ok(Some(node))) = &*shared.node.borrow() else { return None };
    Some(node.annotations.get(REPORT).and_then(|text| NodeReport::parse(text)))
}

async fn keep_current(shared: &Shared) {
    withdraw_stop(shared).await;
    let mut assessments = shared.health.subscribe();
    let mut paths = PathMemory::default();
    let mut limit = RateLimit::new();
    loop {
        if paths.sample(overlay_status().await) {
            sleep(SETTLING).await;
            paths.sample(overlay_status().await);
        }
        let assessment = assessments.borrow_and_update().clone();
        if let Some(assessment) = assessment
            && !assessment.is_from_outage
            && !is_being_joined(&assessment.health)
            && let Some(published) = on_node(shared)
        {
            let (findings, omitted_findings) = findings::select(&assessment.health.findings());
            let report =
                NodeReport { findings, omitted_findings, overlay: paths.report(), stopped: None };
            if limit.admits(published.as_ref(), &report, paths.peer_count()) {
                write(&report).await;
            }
        }
        // No reconcile ends during a long drain.
        let _ = timeout(2 * MAX_DELAY, assessments.changed()).await;
    }
}

async fn overlay_status() -> Option<Status> {
    if Path::new(OVERLAY_ENROLMENT).exists() { running_overlay().await } else { None }
}

async fn write(report: &NodeReport) {
    let change = [(REPORT, Some(report.annotation()))];
    let written = async { StateDir::system().client()?.annotate(&change).await };
    if let Ok(Err(problem)) = timeout(2 * API_TIMEOUT, written).await {
        tracing::debug!("{}", problem.one_line());
    }
}
