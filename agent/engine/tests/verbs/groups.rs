//! A node's turn in its NodeGroup.

use cluster::node_groups::{NodeGroup, TurnRecord};
use jiff::Timestamp;
use model::autonomy::SERVING_MARK;
use model::group::{NODE_STATE, NodeState};
use model::rollout::{RolloutPhase, RolloutProgress, Turn};
use model::workload::Workload;
use model::{Digest, paths};
use nodegraft_engine::ops::Platform;
use nodegraft_engine::ops::repair::{self, Caller};
use nodegraft_engine::ops::{request, self_update};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::crashes::at_every_step;
use crate::fake::*;

fn with_pod() -> Machine {
    let machine = Machine::joined();
    machine.world().pods.push(pod("web"));
    machine
}

fn kubelet(config: Value) -> Value {
    json!({"config": {"kubelet": {"config": config}}})
}

fn new_agent() -> Value {
    json!({"amd64": {"url": "new", "sha256": Digest::of("new")}})
}

/// As the controller does.
fn give_turn(machine: &Machine, spec: Value) {
    let object = json!({"metadata": {"name": "shops"}, "spec": spec});
    let mut group: NodeGroup = serde_json::from_value(object).unwrap();
    let id = format!("turn{}", group.revision());
    let record = json!({
        "node": NODE_NAME, "id": id, "revision": group.revision(), "startedAt": Timestamp::UNIX_EPOCH,
    });
    group.status.turns = vec![serde_json::from_value::<TurnRecord>(record).unwrap()];
    machine.world().group = Some(group);
    machine.ask(&Turn { group: "shops".into(), id }.annotation());
}

/// Runs the daemon, and all that it starts, until the node has answered.
fn settle(machine: &Machine) -> RolloutProgress {
    for _ in 0..4 {
        if machine.world().is_shutting_down {
            machine.power_cycle();
        }
        if std::mem::take(&mut machine.world().agent_upgrade_is_started) {
            machine.run(async |process| request::upgrade_agent(process).await).unwrap();
        }
        machine.daemon();
    }
    machine.answer()
}

fn take_turn(machine: &Machine, spec: Value) -> RolloutProgress {
    give_turn(machine, spec);
    settle(machine)
}

/// By what the node has published.
fn is_current(machine: &Machine) -> bool {
    let mut world = machine.world();
    let state = NodeState::parse(&world.annotations()[NODE_STATE]).unwrap();
    let goal = world.group.as_ref().unwrap().goal().unwrap();
    goal.needs(&state, world.running_kubelet().unwrap(), "amd64").unwrap().is_empty()
}

fn disruptions(machine: &Machine) -> Vec<String> {
    let mut changes = machine.take_changes();
    let words = ["restart", "cordon", "evict", "delete", "reboot"];
    changes.retain(|change| words.iter().any(|word| change.starts_with(word)));
    changes
}

#[test]
fn each_change_takes_the_least_disruption_that_it_needs() {
    let restart = "restart kubelet.service";
    let cases: [(Value, &[&str]); 6] = [
        (json!({"config": {"node": {"labels": {"tier": "a"}}}}), &[]),
        (kubelet(json!({"maxPods": 77})), &[restart]),
        (json!({"agent": new_agent()}), &["restart nodegraft.service"]),
        (kubelet(json!({"cpuManagerPolicy": "static"})), &["cordon", "evict web", restart]),
        (json!({"version": NEW.to_string()}), &["cordon", "evict web", restart]),
        (json!({"reboot": "IfNeeded"}), &["cordon", "evict web", "reboot"]),
    ];
    for (spec, expected) in cases {
        let machine = with_pod();
        machine.world().needs_reboot = true;
        let answer = take_turn(&machine, spec.clone());
        assert!(
            matches!(answer.phase, RolloutPhase::Upgraded | RolloutPhase::Rebooted),
            "{answer:?}"
        );
        assert_eq!(disruptions(&machine), expected, "{spec}");
        assert!(is_current(&machine) && !machine.world().is_cordoned(), "{spec}");
    }
}

fn everything() -> Value {
    let mut spec = kubelet(json!({"maxPods": 77}));
    spec["version"] = NEW.to_string().into();
    spec["agent"] = new_agent();
    spec["reboot"] = "IfNeeded".into();
    spec
}

#[test]
fn the_agent_goes_first_and_the_rest_shares_one_drain() {
    let machine = with_pod();
    machine.world().needs_reboot = true;
    assert_eq!(take_turn(&machine, everything()).phase, RolloutPhase::Upgraded);
    assert_eq!(
        disruptions(&machine),
        ["restart nodegraft.service", "cordon", "evict web", "restart kubelet.service", "reboot"]
    );
    assert!(is_current(&machine));
    machine.assert_in_service(NEW);
}

#[test]
fn a_turn_is_finished_after_a_kill_at_any_step() {
    let start = with_pod();
    start.world().needs_reboot = true;
    let mut spec = everything();
    spec["agent"] = Value::Null;
    give_turn(&start, spec);
    let daemon = async |process: &Process| {
        let caller = Caller::Daemon(Some(Box::new(Ok(process.world().node.clone()))));
        repair::run(process, &caller).await
    };
    at_every_step(&start, daemon, |machine| {
        assert_eq!(settle(machine).phase, RolloutPhase::Upgraded);
        assert!(is_current(machine));
        machine.assert_in_service(NEW);
    });
}

#[test]
fn a_label_that_a_pod_requires_goes_only_with_a_drain() {
    let machine = Machine::joined();
    take_turn(&machine, json!({"config": {"node": {"labels": {"tier": "a"}}}}));
    let node_selector = [("tier".into(), "a".into())].into();
    machine.world().pods.push(Workload { node_selector, ..pod("web") });
    take_turn(&machine, json!({}));
    assert_eq!(disruptions(&machine), ["cordon", "evict web"]);
    assert!(is_current(&machine));
}

#[test]
fn the_settings_lie_under_the_file_and_outlast_its_edits_until_the_node_opts_out() {
    let machine = Machine::joined_with(&max_pods(50));
    let file = machine.config_file();
    take_turn(&machine, kubelet(json!({"maxPods": 77, "podPidsLimit": 999})));
    let has = |texts: [&str; 3]| texts.map(|text| machine.kubelet_config().contains(text));
    let values = ["\"maxPods\": 50", "\"maxPods\": 77", "999"];
    assert_eq!(has(values), [true, false, true]);
    assert_eq!(machine.config_file(), file);

    machine.edit_config("");
    machine.daemon();
    assert_eq!(has(values), [false, true, true]);

    machine.edit_config("  management: local\n");
    machine.daemon();
    assert_eq!(has(values), [false; 3]);
    assert_eq!(take_turn(&machine, kubelet(json!({"maxPods": 77}))).phase, RolloutPhase::Blocked);
}

#[test]
fn settings_that_kubelet_or_the_self_test_fails_with_are_rolled_back() {
    for bad in
        [json!({"featureGates": {FATAL_SETTING: true}}), json!({"clusterDNS": [HARMFUL_SETTING]})]
    {
        let machine = with_pod();
        take_turn(&machine, kubelet(json!({"maxPods": 77})));
        let before = machine.kubelet_config();
        let answer = take_turn(&machine, kubelet(bad));
        assert_eq!(answer.phase, RolloutPhase::Failed);
        assert!(answer.message.contains("was rolled back to the earlier settings"), "{answer:?}");
        assert_eq!(machine.kubelet_config(), before);
        assert!(!is_current(&machine));
        assert_eq!(machine.world().pods.len(), 1);
        machine.assert_in_service(OLD);
    }
}

#[test]
fn a_notice_does_nothing_unless_the_group_itself_gives_that_turn() {
    let forgeries: [fn(&mut World); 6] = [
        |world| world.group = None,
        |world| world.group.as_mut().unwrap().status.turns.clear(),
        |world| world.group.as_mut().unwrap().status.turns[0].node = "mi-2".into(),
        |world| world.group.as_mut().unwrap().status.turns[0].id = "other".into(),
        |world| world.group.as_mut().unwrap().spec.version = Some(OLD.to_string()),
        |world| {
            let labels = [("fleet".into(), "labs".into())].into();
            world.group.as_mut().unwrap().spec.node_selector.terms.match_labels = Some(labels);
        },
    ];
    for forge in forgeries {
        let machine = with_pod();
        give_turn(&machine, everything());
        forge(&mut machine.world());
        assert_eq!(settle(&machine).phase, RolloutPhase::Cancelled);
        assert_eq!(machine.take_changes(), [""; 0]);
    }
}

#[test]
fn a_drain_that_may_not_begin_leaves_the_turn_to_others() {
    type Arrange = fn(&mut World);
    let cases: [(Arrange, &str); 3] = [
        (|world| world.faults.protected_pods = ["web".into()].into(), "its budget allows none"),
        (
            |world| world.pods[0].protected_until = Some(Timestamp::MAX),
            "do-not-disrupt: default/web",
        ),
        (|world| world.pods[0].has_local_data = true, "spec.drain"),
    ];
    for (arrange, cause) in cases {
        let machine = with_pod();
        arrange(&mut machine.world());
        let began = machine.world().now;
        give_turn(&machine, json!({"version": NEW.to_string()}));
        assert!(machine.daemon().healthy);
        assert_eq!(machine.answer().phase, RolloutPhase::Blocked);
        assert!(machine.answer().message.contains(cause), "{:?}", machine.answer());
        assert!(machine.world().now < began + MINUTE);
        assert_eq!(disruptions(&machine), [""; 0]);
        assert_eq!(machine.world().events, []);
    }
}

#[test]
fn a_termination_grace_period_deletes_what_is_left_in_time_for_it_to_end() {
    let machine = with_pod();
    let job =
        Workload { protected_until: Some(Timestamp::MAX), grace_period: 10 * MINUTE, ..pod("job") };
    machine.world().pods.extend([job, pod("database")]);
    machine.world().faults.protected_pods.insert("database".into());
    give_turn(&machine, json!({"version": NEW.to_string(), "terminationGracePeriod": "1h"}));
    machine.daemon_beside(async |process| {
        let left = || Vec::from_iter(process.world().pods.iter().map(|pod| pod.name.clone()));
        sleep(49 * MINUTE).await;
        assert_eq!(left(), ["job", "database"]);
        sleep(10 * MINUTE).await;
        assert_eq!(left(), ["database"]);
    });
    assert_in_order(
        &machine.take_changes(),
        &["evict web", "delete job with 59", "delete database with 2"],
    );
    machine.assert_in_service(NEW);
}

#[test]
fn a_node_takes_no_turn_until_it_has_caught_up_after_an_outage() {
    let machine = with_pod();
    let mark = machine.run(async |process| process.state().path(SERVING_MARK));
    std::fs::create_dir_all(mark.parent().unwrap()).unwrap();
    std::fs::write(&mark, "").unwrap();
    let spec = json!({"version": NEW.to_string()});
    assert_eq!(take_turn(&machine, spec.clone()).phase, RolloutPhase::Blocked);
    std::fs::remove_file(mark).unwrap();
    assert_eq!(take_turn(&machine, spec).phase, RolloutPhase::Upgraded);
}

#[test]
fn it_never_deletes_data_that_the_group_has_not_allowed_to_go() {
    let machine = with_pod();
    machine.world().pods[0].has_local_data = true;
    let mut spec = json!({"version": NEW.to_string(), "terminationGracePeriod": "1s"});
    assert_eq!(take_turn(&machine, spec.clone()).phase, RolloutPhase::Blocked);
    spec["drain"] = json!({"deleteEmptyDirData": true});
    assert_eq!(take_turn(&machine, spec).phase, RolloutPhase::Upgraded);
}

#[test]
fn a_drain_that_stalls_gives_way_and_uncordons() {
    let machine = with_pod();
    machine.world().pods[0].terminating = true;
    give_turn(&machine, json!({"version": NEW.to_string()}));
    machine.daemon_beside(async |process| {
        sleep(10 * MINUTE).await;
        assert!(process.world().is_cordoned());
    });
    assert_eq!(machine.answer().phase, RolloutPhase::Blocked);
    machine.assert_in_service(OLD);
}

#[test]
fn a_permission_to_delete_that_is_taken_back_ends_the_turn() {
    let machine = with_pod();
    machine.world().pods[0].has_local_data = true;
    machine.world().faults.download_seconds = 600;
    give_turn(&machine, json!({"version": NEW.to_string(), "drain": {"deleteEmptyDirData": true}}));
    machine.daemon_beside(async |process| {
        sleep(MINUTE).await;
        process.world().group.as_mut().unwrap().spec.drain.delete_empty_dir_data = false;
    });
    assert_eq!(machine.answer().phase, RolloutPhase::Cancelled);
    assert_eq!(disruptions(&machine), [""; 0]);
}

#[test]
fn a_grace_period_that_runs_out_in_an_outage_deletes_nothing() {
    let machine = with_pod();
    machine.world().faults.protected_pods.insert("web".into());
    give_turn(&machine, json!({"version": NEW.to_string(), "terminationGracePeriod": "10m"}));
    machine.daemon_beside(async |process| {
        for is_down in [true, false] {
            sleep(8 * MINUTE).await;
            process.world().faults.api_is_down = is_down;
        }
    });
    assert_eq!(machine.answer().phase, RolloutPhase::Blocked);
    assert_eq!(disruptions(&machine), ["cordon"]);
    machine.assert_in_service(OLD);
}

#[test]
fn a_node_that_was_not_ready_anyway_does_not_stop_the_rollout() {
    let machine = with_pod();
    machine.world().node.as_mut().unwrap().readiness = cluster::Readiness::NotReady("disk".into());
    assert_eq!(
        take_turn(&machine, json!({"version": NEW.to_string()})).phase,
        RolloutPhase::Blocked
    );
    machine.assert_in_service(OLD);
}

#[test]
fn a_node_that_its_reboot_has_broken_is_not_current_until_it_works() {
    let machine = with_pod();
    let spec = json!({"reboot": "IfNeeded"});
    machine.world().needs_reboot = true;
    give_turn(&machine, spec.clone());
    machine.daemon();
    machine.world().faults.pods_do_not_work = true;
    assert_eq!(settle(&machine).phase, RolloutPhase::Failed);
    assert!(!is_current(&machine));
    assert_eq!(take_turn(&machine, spec.clone()).phase, RolloutPhase::Failed);

    machine.world().faults.pods_do_not_work = false;
    assert_eq!(take_turn(&machine, spec).phase, RolloutPhase::Unchanged);
    assert!(is_current(&machine));
    machine.assert_in_service(OLD);
}

#[test]
fn a_reboot_that_does_not_help_is_a_failure_and_is_not_repeated() {
    let machine = with_pod();
    machine.world().needs_reboot = true;
    give_turn(&machine, json!({"reboot": "IfNeeded"}));
    machine.daemon();
    machine.power_cycle();
    machine.world().needs_reboot = true;
    assert!(settle(&machine).message.contains("the reboot has not helped"));
    machine.assert_in_service(OLD);
}

#[test]
fn an_agent_that_does_not_work_is_rolled_back_and_the_rest_is_not_begun() {
    let machine = with_pod();
    machine.world().faults.broken_binaries.insert(Digest::of("new"));
    let answer = take_turn(&machine, everything());
    assert_eq!(answer.phase, RolloutPhase::Failed);
    assert!(answer.message.contains("was rolled back"), "{answer:?}");
    assert_eq!(machine.world().installed_binary(), Some(Digest::of("nodegraft")));
    assert_eq!(machine.world().pods.len(), 1);
}

#[test]
fn an_agent_that_takes_the_machine_down_is_not_tried_again() {
    let machine = with_pod();
    give_turn(&machine, everything());
    machine.daemon();
    machine.kill_at("judge", async |process| request::upgrade_agent(process).await);
    machine.power_cycle();
    machine.daemon();
    assert_eq!(machine.progress().phase, RolloutPhase::UpgradingAgent);

    machine.run(async |process| self_update::restore(process).await).unwrap();
    assert_eq!(settle(&machine).phase, RolloutPhase::Failed);
    assert_eq!(machine.world().installed_binary(), Some(Digest::of("nodegraft")));
}

#[test]
fn a_package_is_installed_under_the_guard_and_the_kept_one_comes_back() {
    for works in [true, false] {
        let machine = Machine::joined();
        machine.world().facts.packaged = true;
        let new = Digest::of("nodegraft=0.2.1");
        if !works {
            machine.world().faults.broken_binaries.insert(new.clone());
        }
        let answer = take_turn(&machine, json!({"agent": {"version": "0.2.1"}}));
        assert_eq!(answer.phase, if works { RolloutPhase::Upgraded } else { RolloutPhase::Failed });
        assert_in_order(
            &machine.take_changes(),
            &["fetch package", "start guard", "install nodegraft="],
        );
        assert_eq!(machine.world().installed_binary() == Some(new), works);
        assert!(machine.world().runs(paths::AGENT_UNIT));
    }
}
