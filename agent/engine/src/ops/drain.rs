//! Moves a node's workloads away, as far as the operator and their disruption budgets allow.

use std::time::Duration;

use futures::StreamExt;
use model::drain::{self, Deletions, Drain};
use model::workload::Workload;
use model::{Problem, Result};
use tokio::time::{Instant, sleep, timeout_at};

use crate::state::ClusterApi;

const BUDGET_FIX: &str = "Give that workload room elsewhere or loosen its PodDisruptionBudget, or allow a longer --timeout.";

/// Gives the pods that a drain would evict, or says why it would not begin now. Changes nothing.
pub async fn preview(api: &impl ClusterApi, may_delete: Deletions) -> Result<Vec<Workload>> {
    let mut pods = api.workloads().await?;
    pods.retain(|pod| !pod.terminating);
    let blocked = refusals(api, &Vec::from_iter(&pods), true).await;
    match (drain::check_deletions(&pods, may_delete), blocked) {
        (Ok(()), None) => Ok(pods),
        (Ok(()), Some(why)) => Err(Problem::new("the drain could not begin now", why, BUDGET_FIX)),
        (Err(loss), None) => Err(loss),
        (Err(loss), Some(why)) => Err(Problem { cause: format!("{};\n{why}", loss.cause), ..loss }),
    }
}

/// Waits until every eviction is allowed, then cordons and evicts. Faults on the way are tried
/// again until the time is up.
///
/// `owns_cordon` says whether a cordon that is there already is ours, for this drain to take over.
/// `save` must make the drain's new state durable. `report` hears what the drain waits for.
pub async fn run(
    api: &impl ClusterApi,
    drain: &mut Drain,
    owns_cordon: impl Fn() -> bool,
    save: impl AsyncFn(Drain) -> Result<()>,
    report: impl AsyncFn(&str),
) -> Result<()> {
    let limit = drain.timeout;
    let retry = Retry { began: Instant::now(), limit, report };
    if drain.waiting {
        let may_begin = async || {
            if drain.evict {
                let pods = api.workloads().await?;
                check(api, &pods, drain.may_delete).await?;
            }
            // An operator's cordon stays, even one that came during the wait.
            let is_ours = owns_cordon();
            Ok(api.node().await?.is_some_and(|node| is_ours || !node.cordoned))
        };
        let cordon = retry.until_done(Step::Begin, may_begin).await? && drain.cordon;
        let begun = Drain { cordon, waiting: false, ..*drain };
        save(begun).await?;
        *drain = begun;
    }
    if drain.cordon {
        retry.until_done(Step::Begin, async || Ok(api.cordon(true).await?)).await?;
        tracing::info!("cordoned the node");
    }
    if drain.evict {
        // A pod that tolerates the cordon may come back, and is not chased.
        let all = retry.until_done(Step::Finish, async || Ok(api.workloads().await?)).await?;
        retry.until_done(Step::Finish, async || evict(api, &all, drain.may_delete).await).await?;
    }
    Ok(())
}

enum Obstacle {
    /// It may pass by itself.
    Passing(String),
    /// Only the operator can remove it.
    Final(Problem),
}

impl From<Problem> for Obstacle {
    fn from(problem: Problem) -> Self {
        Self::Passing(format!("{}: {}", problem.what, problem.cause))
    }
}

async fn check(
    api: &impl ClusterApi,
    pods: &[Workload],
    may_delete: Deletions,
) -> Result<(), Obstacle> {
    drain::check_deletions(pods, may_delete).map_err(Obstacle::Final)?;
    let running: Vec<_> = pods.iter().filter(|pod| !pod.terminating).collect();
    refusals(api, &running, true).await.map(Obstacle::Passing).map_or(Ok(()), Err)
}

/// Succeeds once none of `all` is left. While a budget holds one pod back, no other is evicted.
async fn evict(
    api: &impl ClusterApi,
    all: &[Workload],
    may_delete: Deletions,
) -> Result<(), Obstacle> {
    let mut left = api.workloads().await?;
    left.retain(|pod| all.iter().any(|first| first.uid == pod.uid));
    let Some(first) = left.first() else { return Ok(()) };
    let unfinished = format!("the pod {first} has not ended");
    left.retain(|pod| !pod.terminating);
    while !left.is_empty() {
        check(api, &left, may_delete).await?;
        let next = drain::next_evictions(&Vec::from_iter(&left));
        if let Some(why) = refusals(api, &next, false).await {
            return Err(Obstacle::Passing(why));
        }
        let evicted: Vec<_> = next.iter().map(|pod| pod.uid.clone()).collect();
        left.retain(|pod| !evicted.contains(&pod.uid));
    }
    Err(Obstacle::Passing(unfinished))
}

/// Asks for each pod's eviction, and gives the reasons for those that are refused.
async fn refusals(api: &impl ClusterApi, pods: &[&Workload], dry_run: bool) -> Option<String> {
    let ask = async |pod: &Workload| {
        let refusal = api.evict(pod, dry_run).await.unwrap_or_else(|problem| Some(problem.cause));
        if refusal.is_none() && !dry_run {
            tracing::info!("evicted the pod {pod}");
        }
        refusal.map(|why| format!("the pod {pod} cannot be evicted: {}", why.trim_end_matches('.')))
    };
    let answers = futures::stream::iter(pods.iter().copied()).map(&ask).buffered(8);
    let reasons: Vec<_> = answers.filter_map(std::future::ready).collect().await;
    (!reasons.is_empty()).then(|| reasons.join(";\n"))
}

#[derive(Clone, Copy)]
enum Step {
    Begin,
    Finish,
}

struct Retry<R> {
    began: Instant,
    limit: Duration,
    report: R,
}

impl<R: AsyncFn(&str)> Retry<R> {
    async fn until_done<T>(
        &self,
        step: Step,
        attempt: impl AsyncFn() -> Result<T, Obstacle>,
    ) -> Result<T> {
        let mut latest = "the API server has not answered".to_owned();
        let attempts = async {
            loop {
                match attempt().await {
                    Ok(value) => return Ok(value),
                    Err(Obstacle::Final(problem)) => return Err(problem),
                    Err(Obstacle::Passing(why)) if why == latest => {}
                    Err(Obstacle::Passing(why)) => {
                        latest = why;
                        let line = latest.replace('\n', " ");
                        match step {
                            Step::Begin => tracing::warn!("the drain cannot begin yet: {line}"),
                            Step::Finish => tracing::info!("the drain waits: {line}"),
                        }
                        (self.report)(&latest).await;
                    }
                }
                let pause = self.began.elapsed() / 10;
                sleep(pause.clamp(Duration::from_millis(200), Duration::from_secs(5))).await;
            }
        };
        host::progress::while_waiting(timeout_at(self.began + self.limit, attempts))
            .await
            .unwrap_or_else(|_| {
                let limit = humantime::format_duration(Duration::from_secs(self.limit.as_secs()));
                let what = match step {
                    Step::Begin => format!("the drain could not begin in {limit}"),
                    Step::Finish => format!("the drain did not finish in {limit}"),
                };
                Err(Problem::new(what, latest, BUDGET_FIX))
            })
    }
}
