//! Order and concurrency within one reconcile.

use std::collections::BTreeSet;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use model::plan::Change;
use model::{Problem, Result};

/// Starts each change as soon as those before it have succeeded. A failure holds back only what
/// waits for it; the rest goes on, and the first failure is the result.
pub async fn run_in_order<'a, F>(
    changes: &'a [Change],
    apply: impl Fn(&'a Change) -> F,
) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let mut waiting: Vec<&Change> = changes.iter().collect();
    let mut done = BTreeSet::new();
    let mut running = FuturesUnordered::new();
    let mut failure = None;
    loop {
        for change in waiting.extract_if(.., |change| change.after.is_subset(&done)) {
            let work = apply(change);
            running.push(async move { (change, work.await) });
        }
        match running.next().await {
            Some((change, Ok(()))) => drop(done.insert(change.id.clone())),
            Some((_, Err(problem))) if failure.is_none() => failure = Some(problem),
            Some((change, Err(problem))) => {
                tracing::debug!("{change} failed too: {}", problem.one_line())
            }
            None => break,
        }
    }
    let circle = waiting.first().map(|change| {
        Problem::new(
            format!("cannot {change}"),
            "it waits for itself",
            "Report this as a bug in nodegraft.",
        )
    });
    failure.or(circle).map_or(Ok(()), Err)
}
