//! Keeps the VPC's routes at the replica that holds the Lease. Every replica forwards all the while,
//! so losing the Lease, or the API server, takes nothing away.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use cluster::election::{Election, Intent, LeaderElector, LeaseState};
use cluster::failure_log::FailureLog;
use cluster::overlay_peers::explain;
use model::{Problem, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::vpc_routes::{RouteState, Vpc, VpcRoutes};
use crate::backoff;
use crate::control::PeerCache;
use crate::relay::PeerRegistry;

pub const ELECTION: Election =
    Election { lease: "nodegraft-gateway", duration: Duration::from_secs(5), explain };
const RESYNC: Duration = Duration::from_secs(30);
/// A write of the last leader may still have been on its way.
const FIRST_RESYNC: Duration = Duration::from_secs(3);

/// At a planned stop: how long another replica has to take the Lease, and then the routes.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(3);
const SUCCESSOR_POLL: Duration = Duration::from_millis(100);
const ROUTE_MOVE_TIMEOUT: Duration = Duration::from_secs(15);
const ROUTE_MOVE_POLL: Duration = Duration::from_millis(250);
/// Packets follow the old route for a moment after it has changed.
const DRAIN_TIME: Duration = Duration::from_secs(1);

/// A node pings at least every ten seconds.
const NODE_IDLE_TIMEOUT: Duration = Duration::from_secs(12);
/// How long a replica must have been fit before it preempts another, which may be only slower.
const MIN_FIT_TIME: Duration = Duration::from_secs(10);
/// A leader that cannot take the routes in this time counts as unfit until a cooldown has passed.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(10);
const TAKEOVER_COOLDOWN: Duration = Duration::from_secs(300);

pub struct Gateway<V> {
    name: String,
    routes: VpcRoutes<V>,
    peers: Arc<PeerCache>,
    registry: Arc<PeerRegistry>,
    leads_until: watch::Sender<Option<Instant>>,
    has_source_destination_check: Cell<bool>,
    takeover_failed_at: Cell<Option<Instant>>,
}

impl<V: Vpc> Gateway<V> {
    pub fn new(
        name: &str,
        routes: VpcRoutes<V>,
        peers: Arc<PeerCache>,
        registry: Arc<PeerRegistry>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            routes,
            peers,
            registry,
            leads_until: watch::Sender::new(None),
            has_source_destination_check: Cell::default(),
            takeover_failed_at: Cell::default(),
        }
    }

    pub fn is_leader(&self) -> bool {
        self.leads_until.borrow().is_some_and(|until| Instant::now() < until)
    }

    /// Returns once `stop` has come and the routes are handed over.
    pub async fn serve(&self, mut elector: LeaderElector, stop: impl Future<Output = ()>) {
        tokio::select! {
            () = self.run_election(&mut elector) => {}
            () = self.reconcile_routes_while_leading() => {}
            () = self.poll_interface() => {}
            () = stop => {}
        }
        self.leads_until.send_replace(None);
        match self.hand_over(&mut elector).await {
            Some(successor) => tracing::info!("stopping; {successor} is the gateway"),
            None => tracing::info!("stopping with no other hub to take the routes"),
        }
    }

    /// Why packets that are routed here would be lost.
    fn unfit_reason(&self) -> Option<&'static str> {
        if self.has_source_destination_check.get() {
            Some("its source/destination check is on")
        } else if self.takeover_failed_at.get().is_some_and(|at| at.elapsed() < TAKEOVER_COOLDOWN) {
            Some("it cannot write the routes")
        } else if self.registry.idle_time().is_none_or(|idle| idle > NODE_IDLE_TIMEOUT) {
            Some("it hears from no node")
        } else {
            None
        }
    }

    async fn poll_interface(&self) {
        loop {
            if let Ok(is_on) = self.routes.vpc.has_source_destination_check().await {
                self.has_source_destination_check.set(is_on);
            }
            sleep(RESYNC).await;
        }
    }

    async fn run_election(&self, elector: &mut LeaderElector) {
        let mut failures = FailureLog::default();
        let mut fit_since = None;
        loop {
            let intent = if let Some(reason) = self.unfit_reason() {
                fit_since = None;
                Intent::AcquireUnfit(reason)
            } else if fit_since.get_or_insert_with(Instant::now).elapsed() > MIN_FIT_TIME {
                Intent::Preempt
            } else {
                Intent::Acquire
            };
            let outcome = elector.reconcile(intent).await;
            let state = outcome.clone().unwrap_or(LeaseState::Vacant);
            self.apply_lease_state(&state);
            let what = "cannot reach the gateway's Lease, and forwarding as before";
            failures.report(outcome.map(drop).map_err(|problem| problem.during(what)));
            sleep(state.interval()).await;
        }
    }

    fn apply_lease_state(&self, state: &LeaseState) {
        match state {
            LeaseState::Leading { until } => {
                self.leads_until.send_replace(Some(*until));
                self.registry.set_gateway(Some(&self.name));
            }
            LeaseState::Following(holder) => {
                self.leads_until.send_replace(None);
                self.registry.set_gateway(Some(holder));
            }
            LeaseState::Vacant if self.is_leader() => {}
            LeaseState::Vacant => self.registry.set_gateway(None),
        }
    }

    async fn reconcile_routes_while_leading(&self) {
        let mut changes = self.leads_until.subscribe();
        loop {
            while !self.is_leader() {
                let _ = changes.changed().await;
            }
            tracing::info!("this hub is the gateway");
            let lease_lost = async {
                while self.is_leader() {
                    let until = changes.borrow_and_update().unwrap_or_else(Instant::now);
                    let _ = timeout_at(until, changes.changed()).await;
                }
            };
            // After a freeze the Lease is looked at before any route is.
            tokio::select! {
                biased;
                () = lease_lost => tracing::info!("this hub no longer holds the gateway's Lease"),
                () = self.reconcile_routes() => {}
            }
        }
    }

    async fn reconcile_routes(&self) {
        let mut failures = FailureLog::default();
        let mut conflicts = FailureLog::default();
        let mut retries = backoff::VPC_ROUTES.build();
        let elected_at = Instant::now();
        let mut has_taken_over = false;
        loop {
            let outcome = self.reconcile_routes_once(&mut conflicts).await;
            let is_overdue =
                outcome.is_err() && !has_taken_over && elected_at.elapsed() > TAKEOVER_TIMEOUT;
            self.takeover_failed_at.set(if is_overdue { Some(Instant::now()) } else { None });
            let delay = if outcome.is_ok() {
                retries = backoff::VPC_ROUTES.build();
                let delay = if has_taken_over { RESYNC } else { FIRST_RESYNC };
                has_taken_over = true;
                delay
            } else {
                retries.next().unwrap_or(RESYNC)
            };
            let what = "cannot point the VPC's routes here";
            failures.report(outcome.map_err(|problem| problem.during(what)));
            sleep(delay).await;
        }
    }

    async fn reconcile_routes_once(&self, conflicts: &mut FailureLog) -> Result<()> {
        let routes = self.routes.observe(&self.peers.hub_interfaces()).await?;
        let missing = self.routes.check_all_exist(&routes);
        // With none of its tables it routes nothing, and another replica may do better.
        if routes.is_empty() {
            return missing;
        }
        let written = self.routes.point_here(&routes).await;
        let foreign = self.routes.check_none_foreign(&routes).await;
        let problems = [missing, foreign].into_iter().filter_map(Result::err);
        conflicts.report(Problem::all("the gateway is incomplete", problems.collect()));
        written
    }

    /// Gives the new leader, or `None` if routes may still point here.
    async fn hand_over(&self, elector: &mut LeaderElector) -> Option<String> {
        let elected = async {
            loop {
                match elector.reconcile(Intent::Release).await {
                    Ok(LeaseState::Following(holder)) => return holder,
                    _ => sleep(SUCCESSOR_POLL).await,
                }
            }
        };
        let successor = timeout(SUCCESSOR_TIMEOUT, elected).await.ok()?;
        self.registry.set_gateway(Some(&successor));
        let moved = async {
            while !self.routes_have_left().await.unwrap_or(false) {
                sleep(ROUTE_MOVE_POLL).await;
            }
        };
        timeout(ROUTE_MOVE_TIMEOUT, moved).await.ok()?;
        sleep(DRAIN_TIME).await;
        Some(successor)
    }

    async fn routes_have_left(&self) -> Result<bool> {
        let routes = self.routes.observe(&self.peers.hub_interfaces()).await?;
        Ok(routes.iter().all(|route| route.state != RouteState::Here))
    }
}
