//! `upgrade` and `reboot` with `--selector` or `--node`.

use std::time::Duration;

use model::Problem;
use model::drain::Deletions;
use model::health::CONDITION;
use model::rollout::RolloutPhase::{
    self, Downloading, Draining, Failed, Planned, Rebooted, Rebooting, Switching, Upgraded,
};
use model::rollout::{Action, PROGRESS, REQUEST, Reboot, Request, Turn};
use nodegraft_fleet::rollout::{self, Interrupts, RolloutOptions, Selection, UpgradeReport};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::fake::{FakeCluster, FakeNode};

const RACK: Selection = Selection::Labels("rack=a");
const UPGRADES: &[(u64, RolloutPhase)] =
    &[(1, Downloading), (10, Draining), (40, Switching), (60, Upgraded)];
const FAILS: &[(u64, RolloutPhase)] = &[(1, Downloading), (60, Failed)];
const BLOCKED: &[(u64, RolloutPhase)] = &[(1, Draining)];

fn upgrade() -> RolloutOptions<'static> {
    RolloutOptions {
        selection: RACK,
        action: Action::Upgrade("1.34".parse().unwrap()),
        timeout: Duration::from_secs(1200),
        may_delete: Deletions::default(),
        dry_run: false,
        max_unavailable: 1.try_into().unwrap(),
    }
}

fn timing_out() -> RolloutOptions<'static> {
    RolloutOptions { timeout: Duration::from_secs(20), ..upgrade() }
}

fn dry_run() -> RolloutOptions<'static> {
    RolloutOptions { dry_run: true, ..upgrade() }
}

fn turn() -> String {
    Turn { group: "shops".into(), id: "a1".into() }.annotation()
}

struct Outcome {
    report: UpgradeReport,
    error: Option<Problem>,
    seconds: u64,
}

impl Outcome {
    async fn of(
        command: impl Future<Output = model::Result<(UpgradeReport, model::Result<()>)>>,
    ) -> Self {
        let began = Instant::now();
        let (report, verdict) = command.await.unwrap();
        Self { report, error: verdict.err(), seconds: began.elapsed().as_secs() }
    }

    fn results(&self) -> Vec<String> {
        let nodes = self.report.nodes.iter();
        nodes.map(|node| json!(node)["result"].as_str().unwrap().into()).collect()
    }

    #[track_caller]
    fn assert_says(&self, index: usize, words: &str) {
        let message = &self.report.nodes[index].message;
        assert!(message.contains(words), "{message}");
    }
}

impl FakeCluster {
    fn following(scripts: &[&[(u64, RolloutPhase)]]) -> Self {
        Self::of(scripts.iter().map(|script| FakeNode::new(script)))
    }

    async fn run(&self, options: RolloutOptions<'_>) -> Outcome {
        self.run_with(options, async |_| {}).await
    }

    async fn run_with(
        &self,
        options: RolloutOptions<'_>,
        meanwhile: impl AsyncFnOnce(&Interrupts),
    ) -> Outcome {
        let admin = self.admin();
        let interrupts = Interrupts::default();
        let command = Outcome::of(rollout::run(&admin, &options, &interrupts));
        tokio::join!(command, meanwhile(&interrupts)).0
    }

    /// With a Ctrl-C after each of these pauses.
    async fn interrupt(&self, pauses: &[u64]) -> Outcome {
        let press = async |interrupts: &Interrupts| {
            for pause in pauses {
                after(*pause).await;
                interrupts.add();
            }
        };
        self.run_with(upgrade(), press).await
    }

    async fn cancel(&self) -> Outcome {
        Outcome::of(rollout::cancel(&self.admin(), RACK, &Interrupts::default())).await
    }

    /// For each node, in which minute it was asked.
    fn asked(&self, began: Instant) -> Vec<Option<u64>> {
        let minute = |node: &FakeNode| {
            assert!(node.requests.len() < 2);
            Some((node.requests.first()?.1 - began).as_secs() / 60)
        };
        self.state().nodes.values().map(minute).collect()
    }

    fn has_annotation(&self, key: &str) -> bool {
        self.state().nodes.values().any(|node| node.annotation(key).is_some())
    }
}

async fn after(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn no_more_nodes_than_allowed_upgrade_at_once() {
    let began = Instant::now();
    let cluster = FakeCluster::following(&[UPGRADES; 5]);
    let outcome =
        cluster.run(RolloutOptions { max_unavailable: 2.try_into().unwrap(), ..upgrade() }).await;
    assert_eq!(outcome.results(), ["upgraded"; 5]);
    assert_eq!(cluster.asked(began), [0, 0, 1, 1, 2].map(Some));
    assert_eq!(outcome.error, None);
    let row = json!(outcome.report.nodes[0]);
    assert_eq!([&row["from"], &row["to"]], ["1.33.4", "1.34.3"]);
}

#[tokio::test(start_paused = true)]
async fn each_request_has_its_own_id_and_expires() {
    let cluster = FakeCluster::following(&[UPGRADES; 2]);
    cluster.run(upgrade()).await;
    let [first, second] = ["n0", "n1"].map(|name| {
        match cluster.with(name, |node| Request::parse(&node.requests[0].0)).unwrap() {
            Request::Command(command) => command,
            Request::Turn(_) => panic!("it is no command's"),
        }
    });
    assert!(first.id.is_some() && first.id != second.id);
    let left = first.expires.unwrap().duration_since(jiff::Timestamp::now());
    assert_eq!(left.as_mins(), 24);
}

#[tokio::test(start_paused = true)]
async fn no_node_is_asked_after_a_failure() {
    let began = Instant::now();
    let cluster = FakeCluster::following(&[UPGRADES, FAILS, UPGRADES]);
    let outcome = cluster.run(upgrade()).await;
    assert_eq!(outcome.results(), ["upgraded", "failed", "skipped"]);
    assert_eq!(cluster.asked(began), [Some(0), Some(1), None]);
    let problem = outcome.error.unwrap();
    assert_eq!(problem.what, "the upgrade has stopped at the node n1");
    assert_eq!(problem.cause, "why[2J");
}

#[tokio::test(start_paused = true)]
async fn nodes_that_cannot_be_asked_are_skipped_and_named() {
    let began = Instant::now();
    let cluster = FakeCluster::following(&[UPGRADES; 5]);
    cluster.with("n0", FakeNode::go_offline);
    cluster.with("n1", |node| node.set_state(json!({"management": "local"})));
    cluster.with("n2", |node| {
        node.condition(CONDITION)["lastHeartbeatTime"] = "2027-01-01T11:00:00Z".into();
    });
    let lose_the_last = async |_: &Interrupts| {
        after(30).await;
        cluster.with("n4", FakeNode::go_offline);
    };
    let outcome = cluster.run_with(upgrade(), lose_the_last).await;
    assert_eq!(outcome.results(), ["skipped", "skipped", "skipped", "upgraded", "skipped"]);
    for (index, why) in [(0, "offline"), (1, "local"), (2, "silent"), (4, "offline")] {
        outcome.assert_says(index, why);
    }
    assert_eq!(cluster.asked(began), [None, None, None, Some(0), None]);
    assert_eq!(outcome.error, None);

    cluster.with("n3", FakeNode::go_offline);
    assert_eq!(cluster.run(upgrade()).await.error.unwrap().what, "there is no node to upgrade");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_turns_out_to_be_offline_keeps_no_request() {
    let cluster = FakeCluster::following(&[&[], UPGRADES]);
    let notice = async |_: &Interrupts| {
        after(40).await;
        cluster.with("n0", FakeNode::go_offline);
    };
    assert_eq!(cluster.run_with(upgrade(), notice).await.results(), ["skipped", "upgraded"]);
    assert!(!cluster.has_annotation(REQUEST));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_goes_offline_in_its_turn_is_unknown_and_stops_the_rollout() {
    let cluster = FakeCluster::following(&[BLOCKED, UPGRADES]);
    let cut = async |_: &Interrupts| {
        after(5).await;
        cluster.with("n0", FakeNode::go_offline);
    };
    let outcome = cluster.run_with(timing_out(), cut).await;
    assert_eq!(outcome.results(), ["unknown", "skipped"]);
    outcome.assert_says(0, "once it is back online");
    assert!(outcome.error.is_some() && !cluster.has_annotation(REQUEST));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_withdraws_the_request_and_says_what_blocked() {
    for (script, words) in [(BLOCKED, "while draining (why[2J)"), (&[], "now withdrawn")] {
        let cluster = FakeCluster::following(&[script, UPGRADES]);
        let outcome = cluster.run(timing_out()).await;
        assert_eq!(outcome.results(), ["failed", "skipped"]);
        outcome.assert_says(0, words);
        assert!(outcome.seconds < 35 && !cluster.has_annotation(REQUEST));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_has_switched_is_waited_for_beyond_the_timeout() {
    let cluster =
        FakeCluster::following(&[&[(1, Draining), (15, Switching), (300, Upgraded)][..]; 2]);
    let outcome = cluster.run(timing_out()).await;
    assert_eq!((outcome.results(), outcome.error), (vec!["upgraded".to_owned(); 2], None));
}

#[tokio::test(start_paused = true)]
async fn an_interrupt_gives_the_nodes_true_outcome_and_starts_no_other() {
    for (second, result) in [(20, "cancelled"), (45, "upgraded")] {
        let cluster = FakeCluster::following(&[UPGRADES; 2]);
        let outcome = cluster.interrupt(&[second]).await;
        assert_eq!(outcome.results(), [result, "skipped"]);
        assert_eq!(outcome.error.unwrap().what, "the upgrade was called off");
        assert!(!cluster.has_annotation(REQUEST));
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_interrupt_leaves_at_once_and_says_what_goes_on() {
    let outcome = FakeCluster::following(&[UPGRADES; 2]).interrupt(&[45, 1]).await;
    assert_eq!(outcome.results(), ["unknown", "skipped"]);
    outcome.assert_says(0, "it is switching");
    assert!(outcome.seconds == 46 && outcome.error.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_be_withdrawn_is_not_called_failed() {
    let cluster = FakeCluster::following(&[BLOCKED]);
    let lose_the_api = async |_: &Interrupts| {
        after(5).await;
        cluster.state().outage = Some(503);
    };
    let outcome = cluster.run_with(timing_out(), lose_the_api).await;
    assert_eq!(outcome.results(), ["unknown"]);
    outcome.assert_says(0, "--cancel");
}

#[tokio::test(start_paused = true)]
async fn a_refused_patch_fails_at_once() {
    let cluster = FakeCluster::following(&[UPGRADES; 2]);
    cluster.state().patch_error = Some(403);
    let outcome = cluster.run(upgrade()).await;
    assert_eq!((outcome.results(), outcome.seconds), (vec!["failed".into(), "skipped".into()], 0));
    outcome.assert_says(0, "HTTP 403");
}

#[tokio::test(start_paused = true)]
async fn cancel_stops_the_command_that_is_running_elsewhere() {
    for (second, result) in [(20, "cancelled"), (45, "upgraded")] {
        let cluster = FakeCluster::following(&[UPGRADES; 2]);
        let cancel = async |_: &Interrupts| {
            after(second).await;
            let outcome = cluster.cancel().await;
            assert_eq!(outcome.results(), [result, "unchanged"]);
            assert_eq!(outcome.error, None);
        };
        let outcome = cluster.run_with(upgrade(), cancel).await;
        assert_eq!(outcome.results(), [result, "skipped"]);
        assert!(outcome.error.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn cancel_takes_a_request_off_an_offline_node_and_leaves_a_groups_turn() {
    let cluster = FakeCluster::following(&[UPGRADES, BLOCKED]);
    cluster.with("n0", |node| {
        node.go_offline();
        node.annotate(PROGRESS, Some(r#"{"phase": "upgraded", "message": "last month"}"#));
        node.annotate(REQUEST, Some("1.34"));
    });
    cluster.with("n1", |node| node.annotate(REQUEST, Some(&turn())));
    let outcome = cluster.cancel().await;
    assert_eq!(outcome.results(), ["cancelled", "skipped"]);
    assert!(outcome.error.unwrap().fix.contains("kubectl patch nodegroup shops"));
    let request = |name| cluster.with(name, |node| node.annotation(REQUEST).map(String::from));
    assert_eq!(["n0", "n1"].map(request), [None, Some(turn())]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_node_keeps_its_request_even_one_that_has_just_come() {
    let cluster = FakeCluster::following(&[BLOCKED, UPGRADES]);
    cluster.state().rival = Some(turn());
    let outcome = cluster.run(upgrade()).await;
    assert_eq!(outcome.results(), ["failed", "skipped"]);
    outcome.assert_says(0, "NodeGroup shops");
    assert_eq!(cluster.with("n0", |node| node.requests.len()), 1);

    let cluster = FakeCluster::following(&[UPGRADES; 2]);
    cluster
        .with("n1", |node| node.annotate(PROGRESS, Some(r#"{"phase":"switching","message":""}"#)));
    assert_eq!(cluster.run(upgrade()).await.results(), ["skipped", "failed"]);
}

#[tokio::test(start_paused = true)]
async fn the_same_request_of_an_earlier_command_is_followed_first() {
    let began = Instant::now();
    let cluster = FakeCluster::following(&[UPGRADES; 2]);
    cluster.with("n1", |node| node.annotate(REQUEST, Some(r#"{"id":"old","version":"1.34"}"#)));
    assert_eq!(cluster.run(upgrade()).await.results(), ["upgraded"; 2]);
    assert_eq!(cluster.asked(began), [Some(1), Some(0)]);
}

#[tokio::test(start_paused = true)]
async fn a_reboot_outlasts_the_nodes_absence_and_passes_over_release_0_1() {
    let boots = [(1, Draining), (5, Rebooting), (900, Rebooted)];
    let cluster = FakeCluster::of([FakeNode::new(&boots), FakeNode::of_release_0_1(UPGRADES)]);
    let boot = async |_: &Interrupts| {
        after(45).await;
        cluster.with("n0", FakeNode::go_offline);
        after(800).await;
        cluster.with("n0", |node| node.condition("Ready")["status"] = "True".into());
    };
    let options = RolloutOptions { action: Action::Reboot(Reboot::IfNeeded), ..timing_out() };
    let outcome = cluster.run_with(options, boot).await;
    assert_eq!(outcome.results(), ["rebooted", "skipped"]);
    assert_eq!(outcome.error, None);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_asks_every_node_and_leaves_no_annotation() {
    let cluster = FakeCluster::following(&[&[(1, Failed)], &[(1, Planned)]]);
    assert_eq!(cluster.run(dry_run()).await.results(), ["failed", "planned"]);
    assert!(!cluster.has_annotation(REQUEST) && !cluster.has_annotation(PROGRESS));
}

#[tokio::test(start_paused = true)]
async fn release_0_1_gets_a_bare_version_only_if_its_drain_may_delete_what_it_would() {
    let allowing = |empty_dir_data, unmanaged_pods| RolloutOptions {
        may_delete: Deletions { empty_dir_data, unmanaged_pods },
        ..upgrade()
    };
    for (only_nodes, options, refusal) in [
        (false, allowing(true, false), Some("shop/bare")),
        (false, allowing(false, true), None),
        (true, allowing(false, true), Some("permission to list pods")),
        (true, allowing(true, true), None),
    ] {
        let cluster = FakeCluster::of([FakeNode::of_release_0_1(UPGRADES)]);
        let pod =
            json!({"metadata": {"name": "bare", "namespace": "shop"}, "spec": {"containers": []}});
        cluster.with("n0", |node| node.pods.push(pod));
        cluster.state().only_nodes = only_nodes;
        let outcome = cluster.run(options).await;
        let request = cluster.with("n0", |node| node.requests.pop().map(|(text, _)| text));
        assert_eq!(request.as_deref(), refusal.is_none().then_some("1.34"));
        assert_eq!(outcome.results(), [if refusal.is_some() { "failed" } else { "upgraded" }]);
        outcome.assert_says(0, refusal.unwrap_or_default());
    }
}

#[tokio::test(start_paused = true)]
async fn the_dry_run_for_release_0_1_sends_nothing() {
    let began = Instant::now();
    let cluster = FakeCluster::of([FakeNode::of_release_0_1(UPGRADES)]);
    for (version, result) in [("1.34", "planned"), ("1.33.4", "unchanged"), ("1.35", "failed")] {
        let action = Action::Upgrade(version.parse().unwrap());
        assert_eq!(cluster.run(RolloutOptions { action, ..dry_run() }).await.results(), [result]);
    }
    assert_eq!(cluster.asked(began), [None]);
}

#[tokio::test(start_paused = true)]
async fn release_0_1_cannot_be_called_off_once_it_has_begun() {
    let old = |script| FakeCluster::of([FakeNode::of_release_0_1(script)]);
    assert_eq!(old(UPGRADES).interrupt(&[20]).await.results(), ["upgraded"]);
    assert_eq!(old(&[]).interrupt(&[20]).await.results(), ["cancelled"]);
    // It had read the request, and not said so yet.
    assert_eq!(
        old(&[(22, Downloading), (50, Upgraded)]).interrupt(&[20]).await.results(),
        ["upgraded"]
    );

    let outcome = old(BLOCKED).run(timing_out()).await;
    assert_eq!(outcome.results(), ["unknown"]);
    outcome.assert_says(0, "nodegraft 0.1 cannot be called off");
}

#[tokio::test(start_paused = true)]
async fn a_selection_of_nothing_or_of_other_softwares_nodes_is_an_error() {
    let mut foreign = FakeNode::of_release_0_1(&[]);
    foreign.condition(CONDITION)["type"] = "Other".into();
    for (nodes, cause) in [(vec![], "no Node has those labels"), (vec![foreign], "from n0")] {
        let admin = FakeCluster::of(nodes).admin();
        let refusal = rollout::run(&admin, &upgrade(), &Interrupts::default()).await.err().unwrap();
        assert!(refusal.what.contains("rack=a") && refusal.cause.contains(cause), "{refusal}");
    }
}

#[tokio::test(start_paused = true)]
async fn named_nodes_are_each_asked_once_and_none_is_if_a_name_is_unknown() {
    let began = Instant::now();
    let cluster = FakeCluster::following(&[UPGRADES; 3]);
    let names = ["n0", "HOST-N2", "n2", "typo"].map(String::from);
    let named = |names| RolloutOptions { selection: Selection::Names(names), ..upgrade() };

    let refused = rollout::run(&cluster.admin(), &named(&names), &Interrupts::default()).await;
    assert_eq!(refused.err().unwrap().what, "cannot upgrade the node \"typo\"");
    assert_eq!(cluster.asked(began), [None; 3]);

    assert_eq!(cluster.run(named(&names[..3])).await.results().len(), 2);
    assert_eq!(cluster.asked(began), [Some(0), None, Some(1)]);
}
