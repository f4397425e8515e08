//! A Lease that makes one replica the leader. Each replica times it by its own clock, from the
//! moment when it last saw it change.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use model::{Problem, Result};
use tokio::time::{Instant, timeout};

use crate::api_error::is_conflict;
use crate::overlay_peers::NAMESPACE;

/// The holder's reason why another replica should take over if it can.
const UNFIT: &str = "nodegraft.io/unfit";
/// The holder stops acting this long before another may start.
const SAFETY_MARGIN: Duration = Duration::from_secs(1);
const RENEW_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// What the replicas compete for.
#[derive(Clone, Copy)]
pub struct Election {
    pub lease: &'static str,
    pub duration: Duration,
    pub explain: fn(kube::Error) -> Problem,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LeaseState {
    Leading {
        until: Instant,
    },
    Following(String),
    /// Nobody holds it, or another's write came between.
    Vacant,
}

impl LeaseState {
    /// The time until the next call of [`LeaderElector::reconcile`].
    pub fn interval(&self) -> Duration {
        if matches!(self, Self::Leading { .. }) { RENEW_INTERVAL } else { POLL_INTERVAL }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Acquire,
    /// Also take it from a holder that is unfit.
    Preempt,
    /// Hold it only for want of a better replica, for this reason.
    AcquireUnfit(&'static str),
    Release,
}

pub struct LeaderElector {
    api: Api<Lease>,
    election: Election,
    name: String,
    /// The Lease's version, and since when it has been seen without a break.
    observed: Option<(Option<String>, Instant)>,
}

impl LeaderElector {
    pub fn new(client: kube::Client, election: Election, name: &str) -> Self {
        Self {
            api: Api::namespaced(client, NAMESPACE),
            election,
            name: name.to_owned(),
            observed: None,
        }
    }

    /// Reads the Lease, and acquires, renews or releases it if this replica may.
    pub async fn reconcile(&mut self, intent: Intent) -> Result<LeaseState> {
        let outcome = match timeout(REQUEST_TIMEOUT, self.read_and_write(intent)).await {
            Ok(Err(error)) if is_conflict(&error) => Ok(LeaseState::Vacant),
            Ok(outcome) => outcome.map_err(self.election.explain),
            Err(_) => Err(Problem::new(
                "the API server does not answer",
                format!("a request took more than {} s", REQUEST_TIMEOUT.as_secs()),
                "Check the cluster's health, and the link to it.",
            )),
        };
        // While the API server was away the holder could not renew, so it gets its full time again.
        outcome.inspect_err(|_| self.observed = None)
    }

    async fn read_and_write(&mut self, intent: Intent) -> kube::Result<LeaseState> {
        let found = self.api.get_opt(self.election.lease).await?;
        let exists = found.is_some();
        let mut lease = found.unwrap_or_default();
        let is_expired =
            self.time_unchanged(&lease) >= duration_of(&lease).unwrap_or(self.election.duration);
        let is_ours = holder_of(&lease) == Some(&self.name);
        if !is_ours {
            let preempts = intent == Intent::Preempt && lease.annotations().contains_key(UNFIT);
            if let Some(holder) = holder_of(&lease)
                && !is_expired
                && !preempts
            {
                return Ok(LeaseState::Following(holder.clone()));
            }
            if intent == Intent::Release {
                return Ok(LeaseState::Vacant);
            }
        }

        let began = Instant::now();
        self.fill_in(&mut lease, intent, is_ours);
        let params = PostParams::default();
        if exists {
            self.api.replace(self.election.lease, &params, &lease).await?;
        } else {
            self.api.create(&params, &lease).await?;
        }
        Ok(match intent {
            Intent::Release => LeaseState::Vacant,
            _ => LeaseState::Leading { until: began + self.election.duration - SAFETY_MARGIN },
        })
    }

    fn time_unchanged(&mut self, lease: &Lease) -> Duration {
        let version = lease.resource_version();
        self.observed.take_if(|(observed, _)| *observed != version);
        let (_, since) = self.observed.get_or_insert((version, Instant::now()));
        since.elapsed()
    }

    fn fill_in(&self, lease: &mut Lease, intent: Intent, is_ours: bool) {
        lease.metadata.name = Some(self.election.lease.into());
        match intent {
            Intent::AcquireUnfit(reason) => {
                lease.annotations_mut().insert(UNFIT.into(), reason.into())
            }
            _ => lease.annotations_mut().remove(UNFIT),
        };
        let now = MicroTime(Timestamp::now());
        let spec = lease.spec.get_or_insert_default();
        if !is_ours {
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity =
            if intent == Intent::Release { None } else { Some(self.name.clone()) };
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(self.election.duration.as_secs() as i32);
    }
}

fn holder_of(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}

fn duration_of(lease: &Lease) -> Option<Duration> {
    let seconds = lease.spec.as_ref()?.lease_duration_seconds?;
    Some(Duration::from_secs(seconds.unsigned_abs().into()))
}
