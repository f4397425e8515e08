//! Runs the planner against the API server. While no NodeGroup exists it only watches for one.

mod cache;
mod leader;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use cluster::election::{Election, Intent, LeaderElector, LeaseState};
use cluster::failure_log::FailureLog;
use cluster::node_groups::{NodeGroup, explain};
use futures::StreamExt;
use kube::api::PartialObjectMeta;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, ResourceExt};
use model::Result;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use self::cache::{Cache, explain_watch};
use self::leader::Leader;

const ELECTION: Election =
    Election { lease: "nodegraft-controller", duration: Duration::from_secs(12), explain };
const LEASE_INTERVAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(5);

pub struct GroupController {
    client: kube::Client,
    identity: String,
    group_count: watch::Sender<usize>,
    /// Empty unless this replica leads.
    cache: RefCell<Cache>,
}

/// Empties the cache however a term ends.
struct Term<'a>(&'a RefCell<Cache>);

impl Drop for Term<'_> {
    fn drop(&mut self) {
        self.0.take();
    }
}

impl GroupController {
    /// No other replica may have this identity. One that restarts with it leads again at once.
    pub fn new(client: kube::Client, identity: &str) -> Self {
        let (group_count, cache) = Default::default();
        Self { client, identity: identity.into(), group_count, cache }
    }

    /// For replicas that may share a host.
    pub fn with_unique_name(client: kube::Client, host: &str) -> Self {
        Self::new(client, &format!("{host}_{:08x}", fastrand::u32(..)))
    }

    pub fn group_count(&self) -> usize {
        *self.group_count.borrow()
    }

    /// `None` unless this replica leads.
    pub fn led_groups(&self) -> Option<Vec<NodeGroup>> {
        let cache = self.cache.borrow();
        cache.is_complete().then(|| cache.cluster.groups.values().cloned().collect())
    }

    /// Never returns. It waits out an outage, and a lack of permissions or of the definition.
    pub async fn run(&self) {
        let count = async {
            let mut failures = FailureLog::default();
            loop {
                let ended = self.count_groups(&mut failures).await;
                failures.report_first(ended);
                sleep(RETRY).await;
            }
        };
        tokio::select! {
            () = count => {}
            () = self.campaign() => {}
        }
    }

    /// Lets another replica lead at once. Call it after [`run`](Self::run) has been dropped.
    pub async fn resign(&self) {
        if let Err(problem) = self.elector().reconcile(Intent::Release).await {
            tracing::debug!("{}", problem.one_line());
        }
    }

    fn elector(&self) -> LeaderElector {
        LeaderElector::new(self.client.clone(), ELECTION, &self.identity)
    }

    async fn count_groups(&self, failures: &mut FailureLog) -> Result<()> {
        let api = Api::<PartialObjectMeta<NodeGroup>>::all(self.client.clone());
        let mut events = pin!(watcher(api, watcher::Config::default()));
        let mut names = BTreeSet::new();
        while let Some(event) = events.next().await {
            match event.map_err(explain_watch)? {
                Event::Init => {
                    names.clear();
                    continue;
                }
                Event::InitApply(group) | Event::Apply(group) => {
                    names.insert(group.name_any());
                }
                Event::Delete(group) => {
                    names.remove(&group.name_any());
                }
                Event::InitDone => failures.report(Ok(())),
            }
            self.group_count.send_replace(names.len());
        }
        Ok(())
    }

    async fn campaign(&self) {
        let mut elector = self.elector();
        let mut failures = FailureLog::default();
        loop {
            let _ = self.group_count.subscribe().wait_for(|count| *count > 0).await;
            let outcome = match elector.reconcile(Intent::Acquire).await {
                Ok(LeaseState::Leading { until }) => self.lead(&mut elector, until).await,
                other => other.map(drop),
            };
            let pause = if outcome.is_ok() { LEASE_INTERVAL } else { RETRY };
            failures.report_first(outcome);
            sleep(pause).await;
        }
    }

    /// Until the last group is gone, the Lease is lost, or a watch breaks.
    async fn lead(&self, elector: &mut LeaderElector, until: Instant) -> Result<()> {
        let _term = Term(&self.cache);
        let leader = Leader::new(&self.client, &self.cache);
        tokio::select! {
            biased;
            () = keep_lease(elector, until) => Ok(()),
            ended = leader.run() => ended,
        }
    }
}

/// Returns before another replica can have it.
async fn keep_lease(elector: &mut LeaderElector, mut until: Instant) {
    loop {
        let renew = async {
            sleep(LEASE_INTERVAL).await;
            elector.reconcile(Intent::Acquire).await
        };
        tokio::select! {
            biased;
            () = sleep_until(until) => break,
            renewed = renew => match renewed {
                Ok(LeaseState::Leading { until: later }) => until = later,
                Ok(LeaseState::Following(_)) => break,
                Ok(LeaseState::Vacant) | Err(_) => {}
            },
        }
    }
    tracing::warn!("this replica has lost the Lease, and no longer leads the NodeGroups");
}
