//! Runs the checks when an administrator asks for them through the hub's record.

use std::pin::pin;
use std::time::Duration;

use cluster::overlay_peers::check_request::{Answer, CheckRequest};
use cluster::overlay_peers::{Records, explain};
use futures::StreamExt;
use kube::Api;
use kube::runtime::{WatchStreamExt, watcher};
use model::health::Check;
use model::{Problem, Result};
use tokio::time::timeout;

use crate::backoff::WatchBackoff;

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A list of nodes can be long, and an object's annotations may hold 256 KiB.
const MAX_DETAIL: usize = 4096;

pub async fn answer_requests(
    records: &Records,
    own_name: &str,
    run_checks: impl AsyncFn() -> Result<Vec<Check>>,
    connected: impl Fn() -> usize,
) {
    let own = watcher::Config::default().fields(&format!("metadata.name={own_name}"));
    let changes = watcher(Api::clone(&records.api), own).backoff(WatchBackoff::default());
    let mut changes = pin!(changes.applied_objects());
    let answer = async || {
        // An event can be old, and its request answered.
        let read = || async { records.api.get_opt(own_name).await.map_err(explain) };
        let record = net::retrying(read).await?;
        let Some(request) = record.as_ref().and_then(CheckRequest::pending) else { return Ok(()) };
        let checks = findings(run_checks()).await;
        let answer = Answer { checks, connected: connected() };
        net::retrying(|| request.answer(records, own_name, &answer)).await
    };
    while let Some(change) = changes.next().await {
        if change.is_ok_and(|record| CheckRequest::pending(&record).is_some())
            && let Err(problem) = answer().await
        {
            tracing::warn!("{}", problem.during("cannot answer `hub check`").one_line());
        }
    }
}

/// Checks that cannot be run are a failure too.
async fn findings(checks: impl Future<Output = Result<Vec<Check>>>) -> Vec<Check> {
    let outcome = timeout(TIME_LIMIT, checks).await.unwrap_or_else(|_| {
        Err(Problem::new(
            "the hub's checks did not finish",
            format!("they took over {} s", TIME_LIMIT.as_secs()),
            "Check that the hub reaches AWS and the API server. `nodegraft hub check` on its machine waits longer.",
        ))
    });
    let mut checks = outcome.unwrap_or_else(|problem| vec![Check::new("answer", Err(problem))]);
    for Check { detail, .. } in &mut checks {
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL));
    }
    checks
}
