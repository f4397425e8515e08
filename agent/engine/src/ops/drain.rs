//! Moves a node's workloads away, as far as the operator and their disruption budgets allow.

use std::cell::Cell;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use model::drain::{self, Deletions, Drain, OnBlocked};
use model::group::DO_NOT_DISRUPT;
use model::workload::{self, Workload};
use model::{ErrorKind, Problem, Result};
use tokio::time::{Instant, sleep, timeout_at};

use crate::state::ClusterApi;

const BUDGET_FIX: &str = "Give that workload room elsewhere or loosen its PodDisruptionBudget, or allow a longer --timeout.";
const GROUP_FIX: &str =
    "Give that workload room elsewhere, or give the NodeGroup a terminationGracePeriod.";
/// Long enough for the replica that the last node has evicted to start, as a rule.
const YIELD_AFTER: Duration = Duration::from_secs(30);
const WITHOUT_END: Duration = Duration::from_secs(365 * 24 * 3600);
/// A group's drain gives way if no pod has gone for this long, beyond the time that one may take to end.
const STALLED_AFTER: Duration = Duration::from_secs(10 * 60);
/// A pod that is deleted this much too late was not held back, but overlooked.
const LATE: Duration = Duration::from_secs(60);
/// How long after a termination grace period the last pods are still waited for.
const LAST_PODS: Duration = Duration::from_secs(15);

/// The operation that a drain is part of.
pub trait DrainOwner {
    fn now(&self) -> Timestamp;

    /// Makes the drain's new state durable.
    async fn save(&self, drain: Drain) -> Result<()>;

    /// Whether a cordon that is there already is ours, for this drain to take over.
    fn owns_cordon(&self) -> bool {
        false
    }

    /// Hears what the drain waits for.
    async fn report(&self, _obstacle: &str) {}

    /// Fails with [`ErrorKind::Cancelled`] once the drain is no longer wanted.
    async fn confirm(&self) -> Result<()> {
        Ok(())
    }
}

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
/// again until the time is up. The owner has confirmed it last of all.
pub async fn run(api: &impl ClusterApi, drain: &mut Drain, owner: &impl DrainOwner) -> Result<()> {
    let retry = Retry::new(drain, owner);
    if drain.waiting {
        let may_begin = async || {
            if drain.evict {
                let pods = api.workloads().await?;
                check(api, &pods, drain, owner.now()).await?;
            }
            // An operator's cordon stays, even one that came during the wait.
            let is_ours = owner.owns_cordon();
            Ok(api.node().await?.is_some_and(|node| is_ours || !node.cordoned))
        };
        let cordon = retry.until_done(Step::Begin, may_begin).await? && drain.cordon;
        let begun = Drain { cordon, waiting: false, ..*drain };
        owner.save(begun).await?;
        *drain = begun;
    }
    if drain.cordon {
        retry.until_done(Step::Begin, async || Ok(api.cordon(true).await?)).await?;
        tracing::info!("cordoned the node");
    }
    if drain.evict {
        // A pod that tolerates the cordon may come back, and is not chased.
        let all = retry.until_done(Step::Finish, async || Ok(api.workloads().await?)).await?;
        let longest_grace = all.iter().map(|pod| pod.grace_period).max().unwrap_or_default();
        let progress = Cell::new((all.len(), Instant::now()));
        let evict_rest = async || {
            let left = api.left_of(&all).await?;
            if left.len() < progress.get().0 {
                progress.set((left.len(), Instant::now()));
            }
            let is_stalled = progress.get().1.elapsed() > STALLED_AFTER + longest_grace;
            match evict(api, left, drain, owner.now()).await {
                Err(Obstacle::Passing(why))
                    if is_stalled && drain.on_blocked == OnBlocked::Yield =>
                {
                    let problem = Problem::new("the drain makes no progress", why, GROUP_FIX);
                    Err(Obstacle::Final(problem.with_kind(ErrorKind::Blocked)))
                }
                outcome => outcome,
            }
        };
        retry.until_done(Step::Finish, evict_rest).await?;
    }
    retry.until_done(Step::Finish, async || Ok(())).await
}

enum Obstacle {
    /// It may pass by itself.
    Passing(String),
    /// Only the operator can remove it.
    Final(Problem),
}

impl From<Problem> for Obstacle {
    fn from(problem: Problem) -> Self {
        if problem.kind == ErrorKind::Cancelled {
            return Self::Final(problem);
        }
        Self::Passing(format!("{}: {}", problem.what, problem.cause))
    }
}

async fn check(
    api: &impl ClusterApi,
    pods: &[Workload],
    drain: &Drain,
    now: Timestamp,
) -> Result<(), Obstacle> {
    drain::check_deletions(pods, drain.may_delete).map_err(Obstacle::Final)?;
    let running: Vec<_> = pods.iter().filter(|pod| !pod.terminating).collect();
    let refusal = match drain.on_blocked {
        OnBlocked::Delete { .. } => None,
        OnBlocked::Yield if running.iter().any(|pod| pod.is_protected(now)) => {
            protection(&running, now)
        }
        OnBlocked::Yield | OnBlocked::Wait => refusals(api, &running, true).await,
    };
    refusal.map(Obstacle::Passing).map_or(Ok(()), Err)
}

fn protection(pods: &[&Workload], now: Timestamp) -> Option<String> {
    let protected: Vec<_> = pods.iter().filter(|pod| pod.is_protected(now)).collect();
    (!protected.is_empty())
        .then(|| format!("pods with {DO_NOT_DISRUPT}: {}", workload::names(&protected)))
}

/// Succeeds once none is `left`. While a budget holds one pod back, no other is evicted.
async fn evict(
    api: &impl ClusterApi,
    mut left: Vec<Workload>,
    drain: &Drain,
    now: Timestamp,
) -> Result<(), Obstacle> {
    let Some(first) = left.first() else { return Ok(()) };
    let unfinished = format!("the pod {first} has not ended");
    left.retain(|pod| !pod.terminating);
    if let OnBlocked::Delete { grace_period, deadline } = drain.on_blocked {
        if left.is_empty() && now > deadline + LAST_PODS {
            return Ok(());
        }
        let is_overdue =
            |pod: &Workload| now + pod.grace_period.min(grace_period) > deadline + LATE;
        if left.iter().any(is_overdue) {
            return Err(Obstacle::Final(missed_grace_period()));
        }
        check(api, &left, drain, now).await?;
        let held = evict_or_delete(api, &left, deadline, now).await?;
        return Err(Obstacle::Passing(held.unwrap_or(unfinished)));
    }
    while !left.is_empty() {
        check(api, &left, drain, now).await?;
        let next = drain::next_evictions(&Vec::from_iter(&left));
        if let Some(why) = refusals(api, &next, false).await {
            return Err(Obstacle::Passing(why));
        }
        let evicted: Vec<_> = next.iter().map(|pod| pod.uid.clone()).collect();
        left.retain(|pod| !evicted.contains(&pod.uid));
    }
    Err(Obstacle::Passing(unfinished))
}

fn missed_grace_period() -> Problem {
    Problem::new(
        "the termination grace period has run out unused",
        "the node was cut off or stopped, so its pods would not get their time to end",
        "Its next turn starts a new period.",
    )
    .with_kind(ErrorKind::Blocked)
}

/// Deletes each pod that needs all the time until the deadline to end, and evicts those of the others
/// that may be. Says what holds the rest.
async fn evict_or_delete(
    api: &impl ClusterApi,
    pods: &[Workload],
    deadline: Timestamp,
    now: Timestamp,
) -> Result<Option<String>> {
    let time_left = Duration::try_from(deadline.duration_since(now)).unwrap_or_default();
    let (due, mut others): (Vec<_>, Vec<_>) =
        pods.iter().partition(|pod| pod.grace_period >= time_left);
    for pod in due {
        api.delete(pod, time_left).await?;
        tracing::warn!("deleted the pod {pod}, because the termination grace period ends");
    }
    let protected = protection(&others, now);
    others.retain(|pod| !pod.is_protected(now));
    Ok(refusals(api, &others, false).await.or(protected))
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

struct Retry<'a, O> {
    began: Instant,
    timeout: Duration,
    on_blocked: OnBlocked,
    owner: &'a O,
}

impl<'a, O: DrainOwner> Retry<'a, O> {
    fn new(drain: &Drain, owner: &'a O) -> Self {
        Self { began: Instant::now(), timeout: drain.timeout, on_blocked: drain.on_blocked, owner }
    }

    fn limit(&self, step: Step) -> Duration {
        match (self.on_blocked, step) {
            (OnBlocked::Wait, _) => self.timeout,
            (OnBlocked::Yield, Step::Begin) => YIELD_AFTER,
            _ => WITHOUT_END,
        }
    }

    fn timed_out(&self, step: Step, obstacle: String) -> Problem {
        let limit = humantime::format_duration(Duration::from_secs(self.limit(step).as_secs()));
        let what = match step {
            Step::Begin => format!("the drain could not begin in {limit}"),
            Step::Finish => format!("the drain did not finish in {limit}"),
        };
        let fix = if self.on_blocked.waits() { BUDGET_FIX } else { GROUP_FIX };
        Problem::new(what, obstacle, fix).with_kind(ErrorKind::Blocked)
    }

    async fn until_done<T>(
        &self,
        step: Step,
        attempt: impl AsyncFn() -> Result<T, Obstacle>,
    ) -> Result<T> {
        let attempt = async || {
            self.owner.confirm().await?;
            attempt().await
        };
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
                        self.owner.report(&latest).await;
                    }
                }
                let pause = self.began.elapsed() / 10;
                sleep(pause.clamp(Duration::from_millis(200), Duration::from_secs(5))).await;
            }
        };
        let deadline = self.began + self.limit(step);
        let outcome = host::progress::while_waiting(timeout_at(deadline, attempts)).await;
        outcome.unwrap_or_else(|_| Err(self.timed_out(step, latest)))
    }
}
