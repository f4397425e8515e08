//! The gateway's Lease.

use std::time::Duration;

use cluster::election::{Intent, LeaderElector, LeaseState};
use nodegraft_hub::gateway::ELECTION;
use tokio::time::{Instant, sleep};

use crate::support::*;

fn elector(api: &FakeApi, name: &str) -> LeaderElector {
    LeaderElector::new(api.hub_link().client, ELECTION, name)
}

async fn leads(elector: &mut LeaderElector, intent: Intent) -> bool {
    matches!(elector.reconcile(intent).await, Ok(LeaseState::Leading { .. }))
}

/// Says how long it took.
async fn until_it_leads(elector: &mut LeaderElector) -> Duration {
    let began = Instant::now();
    while !leads(elector, Intent::Acquire).await {
        sleep(LeaseState::Vacant.interval()).await;
    }
    began.elapsed()
}

#[test]
fn of_two_that_ask_at_once_one_leads() {
    for seed in 0..20 {
        simulate(async {
            let api = FakeApi::seeded(seed);
            let mut first = elector(&api, "a");
            let mut second = elector(&api, "b");
            let outcome = tokio::join!(
                leads(&mut first, Intent::Acquire),
                leads(&mut second, Intent::Acquire)
            );
            assert_ne!(outcome.0, outcome.1, "seed {seed}");
        });
    }
}

#[test]
fn a_leader_that_renews_is_followed_and_one_that_stops_is_replaced_after_its_term() {
    simulate(async {
        let api = FakeApi::new();
        let mut leader = elector(&api, "a");
        let mut follower = elector(&api, "b");
        for _ in 0..20 {
            assert!(leads(&mut leader, Intent::Acquire).await);
            assert_eq!(
                follower.reconcile(Intent::Preempt).await,
                Ok(LeaseState::Following("a".into()))
            );
            advance(1).await;
        }
        let Ok(LeaseState::Leading { until }) = leader.reconcile(Intent::Acquire).await else {
            panic!()
        };
        assert_eq!(until_it_leads(&mut follower).await.as_secs(), 5);
        assert!(until.elapsed() >= Duration::from_secs(1));
        assert_eq!(leader.reconcile(Intent::Acquire).await, Ok(LeaseState::Following("b".into())));
        assert_eq!(api.list(LEASES)[0]["spec"]["leaseTransitions"], 1);
    });
}

#[test]
fn after_an_outage_the_holder_gets_its_full_time_again() {
    simulate(async {
        let api = FakeApi::new();
        assert!(leads(&mut elector(&api, "a"), Intent::Acquire).await);
        let link = api.hub_link();
        let mut follower = LeaderElector::new(link.client.clone(), ELECTION, "b");
        assert!(!leads(&mut follower, Intent::Acquire).await);
        link.cut();
        advance(60).await;
        assert!(follower.reconcile(Intent::Acquire).await.is_err());
        link.restore();
        assert_eq!(until_it_leads(&mut follower).await.as_secs(), 5);
    });
}

#[test]
fn only_a_preemption_takes_the_lease_from_an_unfit_holder() {
    simulate(async {
        let api = FakeApi::new();
        let mut unfit = elector(&api, "a");
        let mut other = elector(&api, "b");
        assert!(leads(&mut unfit, Intent::AcquireUnfit("why")).await);
        assert!(!leads(&mut other, Intent::AcquireUnfit("why")).await);
        assert!(!leads(&mut other, Intent::Acquire).await);
        assert!(leads(&mut other, Intent::Preempt).await);
        assert!(!leads(&mut unfit, Intent::Preempt).await, "the mark has gone with its holder");
    });
}

#[test]
fn only_the_holder_can_release_the_lease_and_it_is_free_at_once() {
    simulate(async {
        let api = FakeApi::new();
        let mut leader = elector(&api, "a");
        let mut other = elector(&api, "b");
        assert!(leads(&mut leader, Intent::Acquire).await);
        assert_eq!(other.reconcile(Intent::Release).await, Ok(LeaseState::Following("a".into())));
        assert_eq!(leader.reconcile(Intent::Release).await, Ok(LeaseState::Vacant));
        assert!(leads(&mut other, Intent::Acquire).await);
    });
}
