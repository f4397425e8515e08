//! `hub check` from a workstation.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use cluster::admin::Admin;
use fleet::hubs::{self, HubReport};
use model::health::Check;
use model::{Problem, Result};
use nodegraft_hub::check::answer_requests;
use tokio::task::spawn_local;

use crate::support::*;

/// The checks are told how often they have been begun.
fn answer_with(hub: &Replica, checks: impl AsyncFn(u32) -> Result<Vec<Check>> + 'static) {
    let (controller, name) = (hub.controller.clone(), hub.own.name.clone());
    let runs = Rc::new(Cell::new(0));
    spawn_local(async move {
        let counted = async || checks(runs.replace(runs.get() + 1) + 1).await;
        let answer = async || answer_requests(controller.records(), &name, &counted, || 7).await;
        controller.keep_watching(answer).await;
    });
}

async fn slow_pass(run: u32) -> Result<Vec<Check>> {
    advance(2).await;
    Ok(vec![Check::new("rbac", Ok(format!("run {run}")))])
}

async fn check(api: &FakeApi) -> Vec<HubReport> {
    hubs::check(&Admin::new(api.admin().client), Duration::from_secs(45)).await.unwrap()
}

fn detail(reports: &[HubReport]) -> &str {
    &reports[0].findings.as_ref().unwrap()[0].detail
}

#[test]
fn each_request_gets_checks_begun_after_it_and_leaves_the_generation_alone() {
    simulate(async {
        let (api, hub) = overlay().await;
        answer_with(&hub, slow_pass);
        let generation = || api.get(PEERS, "hub.a").unwrap()["metadata"]["generation"].clone();
        let before = generation();
        assert_eq!(detail(&check(&api).await), "run 1");
        let a_moment_later = async {
            advance(1).await;
            check(&api).await
        };
        let (first, second) = tokio::join!(check(&api), a_moment_later);
        assert_eq!([detail(&first), detail(&second)], ["run 2", "run 3"]);
        assert_eq!(generation(), before);
        assert_eq!(second[0].connected, Some(7));
    });
}

#[test]
fn a_failure_and_silence_are_problems_and_a_retired_hub_is_not_asked() {
    simulate(async {
        let (api, hub) = overlay().await;
        let _silent = Replica::start(&api, "hub.b", &config()).await;
        answer_with(&hub, async |_| {
            let failure = || Err(Problem::new("broken", "why", "Mend it."));
            Ok(vec![Check::new("rbac", failure()), Check::advisory("records", failure())])
        });
        let problems: Vec<_> = check(&api).await.iter().flat_map(HubReport::problems).collect();
        let [failure, silence] = &problems[..] else { panic!("{problems:?}") };
        assert_eq!(failure.one_line(), "hub.a fails the check rbac: broken: why. Mend it.");
        assert_contains(silence.one_line(), "hub.b did not answer");

        api.admin().revoke("hub.b").await.unwrap();
        assert_eq!(check(&api).await.len(), 1);
    });
}

#[test]
fn checks_that_hang_are_reported_as_failed() {
    simulate(async {
        let (api, hub) = overlay().await;
        answer_with(&hub, async |_| std::future::pending().await);
        assert_contains(&check(&api).await[0].problems()[0].cause, "did not finish");
    });
}

#[test]
fn a_hub_answers_after_its_record_has_been_restored() {
    simulate(async {
        let (api, hub) = overlay().await;
        answer_with(&hub, slow_pass);
        advance(5).await;
        api.delete_custom_resources();
        eventually("the record", || api.get(PEERS, "hub.a").is_some()).await;
        assert_eq!(detail(&check(&api).await), "run 1");
    });
}

#[test]
fn a_cluster_without_the_manifest_has_no_hubs() {
    simulate(async {
        let api = FakeApi::new();
        api.delete_crds();
        assert!(check(&api).await.is_empty());
    });
}
