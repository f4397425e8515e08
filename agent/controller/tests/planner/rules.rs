//! Each rule of a rollout by itself.

use cluster::node_groups::{PROGRESSING, READY, STALLED};
use model::Minor;
use model::config::Management;
use model::group::{DO_NOT_DISRUPT, NODE_STATE, NodeState};
use model::names::HOSTNAME;
use model::rollout::{PROGRESS, REQUEST};
use nodegraft_controller::plan::is_urgent;
use serde_json::json;

use crate::world::{GROUP, World, budget, max_pods, state_with};

const NOBODY: [&str; 0] = [];

#[track_caller]
fn assert_contains(text: String, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[test]
fn one_node_goes_first_and_then_the_budget_is_kept_full() {
    let mut world = World::new(5, "2");
    assert_eq!(world.asked(), ["n0"]);
    world.answer("n0", "draining", "waiting for web-1");
    let status = world.status();
    assert_eq!(
        (&*status.turns[0].phase, &*status.turns[0].message),
        ("draining", "waiting for web-1")
    );
    assert!(status.is(PROGRESSING) && !status.is(READY));
    assert_eq!(world.ready(), "RollingOut: 0 of 5 nodes are current, 1 updating, 4 pending");

    for (done, next) in [("n0", ["n1", "n2"]), ("n2", ["n1", "n3"]), ("n1", ["n3", "n4"])] {
        world.succeed(done);
        assert_eq!(world.asked(), next);
    }
    world.wait(60);
    world.succeed("n3");
    world.succeed("n4");
    assert_eq!(world.ready(), "NodesCurrent: 5 of 5 nodes are current");
    let status = world.status();
    let ready = status.condition(READY).unwrap();
    assert_eq!((&*ready.status, ready.last_transition_time.0), ("True", world.now));
    assert_eq!(ready.observed_generation, world.group().metadata.generation);
    world.wait(3600);
    assert_eq!(world.status(), status);
}

#[test]
fn a_percentage_is_of_all_the_groups_nodes_and_rounded_up() {
    for (nodes, percentage, expected) in
        [(9, "10%", 1), (10, "10%", 2), (9, "25%", 3), (3, "100%", 3)]
    {
        assert_eq!(
            World::proven(nodes, percentage).asked().len(),
            expected,
            "{percentage} of {nodes}"
        );
    }
}

#[test]
fn the_lowest_active_budget_for_drift_holds() {
    let mut world = World::proven(6, "1");
    world.edit(json!({"disruption": {"budgets": [
        {"nodes": "3"},
        {"nodes": "0", "reasons": ["Empty"]},
        {"nodes": "0", "schedule": "0 8 * * mon-fri", "duration": "10h0m0s", "reasons": ["Drifted"]},
    ]}}));
    assert_contains(world.ready(), "a budget allows no disruption");
    world.wait(6 * 3600 - 1);
    assert_eq!(world.asked(), NOBODY);
    world.wait(1);
    assert_eq!(world.asked().len(), 3);
}

#[test]
fn a_failure_stops_the_rollout_until_an_edit_and_then_that_node_goes_first_alone() {
    let mut world = World::proven(5, "3");
    assert_eq!(world.asked(), ["n0", "n1", "n2"]);
    world.answer("n0", "draining", "");
    world.answer("n2", "failed", "kubelet does not start");
    assert_eq!(world.asked(), ["n0"], "only one that has begun goes on");
    world.succeed("n0");
    world.wait(86_400);
    assert_eq!(world.asked(), NOBODY);
    let status = world.status();
    assert!(status.is(STALLED) && status.counts.failed == 1);
    assert_eq!(status.failures[0].message, "kubelet does not start");
    assert_contains(world.ready(), "NodeFailed: n2 has failed");

    world.edit(budget("4"));
    assert_eq!(world.asked(), ["n2"]);
    assert!(world.status().failures.is_empty());
    world.succeed("n2");
    assert_eq!(world.asked(), ["n1", "n3", "n4"]);
}

#[test]
fn taking_a_bad_setting_back_needs_no_turn_of_nodes_that_never_had_it() {
    let mut world = World::new(3, "1");
    world.settle();
    world.answer("n0", "failed", "");
    world.settle();
    world.edit(json!({"config": {}}));
    assert_eq!(world.ready(), "NodesCurrent: 3 of 3 nodes are current");
    assert!(world.status().retries.is_empty());
}

#[test]
fn a_new_goal_calls_off_the_turns_and_starts_with_one_node() {
    let mut world = World::proven(4, "2");
    world.settle();
    world.answer("n0", "draining", "");
    world.edit(max_pods(60));
    assert_eq!(world.asked(), ["first"]);
    assert_eq!(world.status().counts.updating, 2, "the turn that has begun is kept");
    world.answer("n0", "failed", "of the old goal");
    assert_eq!(world.asked(), ["first"]);
    assert!(!world.status().is(STALLED));
}

#[test]
fn each_wave_of_reboots_starts_with_one_node() {
    let mut world = World::new(3, "3");
    world.edit(json!({"config": {}, "reboot": "IfNeeded"}));
    for _ in 0..2 {
        for name in ["n0", "n1", "n2"] {
            world.publish(
                name,
                &NodeState { reboot_needed: vec!["kernel".into()], ..state_with(None) },
            );
        }
        for batch in [&["n0"][..], &["n1", "n2"]] {
            assert_eq!(world.asked(), batch);
            batch.iter().for_each(|name| world.succeed(name));
        }
        assert!(world.status().is(READY));
    }
}

#[test]
fn a_node_that_stays_blocked_does_not_spare_the_next_wave_its_first_node() {
    let mut world = World::new(4, "3");
    world.edit(json!({"config": {}, "reboot": "IfNeeded"}));
    world.change("n3", |node| {
        node.metadata.annotations.as_mut().unwrap().insert(DO_NOT_DISRUPT.into(), "true".into());
    });
    let waiting = NodeState { reboot_needed: vec!["kernel".into()], ..state_with(None) };
    for _ in 0..2 {
        ["n0", "n1", "n2", "n3"].iter().for_each(|name| world.publish(name, &waiting));
        for batch in [&["n0"][..], &["n1", "n2"]] {
            assert_eq!(world.asked(), batch);
            batch.iter().for_each(|name| world.succeed(name));
        }
        assert_eq!(world.asked(), NOBODY);
    }
}

#[test]
fn a_change_that_the_first_node_did_not_need_gets_a_first_node_of_its_own() {
    let mut world = World::new(4, "3");
    world.edit(json!({"reboot": "IfNeeded"}));
    assert_eq!(world.asked(), ["n0"]);
    for name in ["n1", "n2"] {
        world
            .publish(name, &NodeState { reboot_needed: vec!["kernel".into()], ..state_with(None) });
    }
    world.succeed("n0");
    assert_eq!(world.asked(), ["n1", "n3"]);
    world.succeed("n1");
    assert_eq!(world.asked(), ["n2", "n3"]);
}

#[test]
fn a_node_that_its_reboot_has_left_cordoned_is_not_current_and_goes_first_again() {
    let mut world = World::new(2, "2");
    world.edit(json!({"config": {}, "reboot": "IfNeeded"}));
    for name in ["n0", "n1"] {
        world
            .publish(name, &NodeState { reboot_needed: vec!["kernel".into()], ..state_with(None) });
    }
    assert_eq!(world.asked(), ["n0"]);
    world.publish("n0", &NodeState { is_kept_cordoned: true, ..state_with(None) });
    world.answer("n0", "failed", "it is not healthy after its reboot");
    world.settle();
    world.edit(budget("3"));
    assert_eq!(world.asked(), ["n0"]);
}

#[test]
fn the_node_with_the_most_to_change_goes_first() {
    let mut world = World::new(2, "2");
    world.edit(json!({"version": "1.34"}));
    world.change("n0", |node| {
        node.status.as_mut().unwrap().node_info.as_mut().unwrap().kubelet_version =
            "v1.34.3".into();
    });
    assert_eq!(world.asked(), ["n1"]);
}

#[test]
fn a_node_that_is_offline_before_its_turn_holds_nothing_up_and_catches_up() {
    let mut world = World::new(2, "1");
    world.set_ready("n0", "Unknown");
    assert_eq!(world.asked(), ["n1"]);
    world.succeed("n1");
    assert_eq!(world.ready(), "NodesCurrent: 1 of 2 nodes are current, 1 offline");
    assert_eq!(world.held(), ["n0 Offline"]);
    world.set_ready("n0", "True");
    assert_eq!(world.asked(), ["n0"]);
}

#[test]
fn a_node_that_goes_offline_in_its_turn_counts_until_it_is_skipped() {
    let mut world = World::proven(3, "1");
    world.settle();
    world.answer("n0", "rebooting", "");
    world.set_ready("n0", "Unknown");
    world.wait(86_400);
    assert_eq!(world.asked(), ["n0"]);
    assert_eq!(world.held(), ["n0 OfflineInTurn"]);
    world.edit(json!({"skipNodes": ["n0"]}));
    assert_eq!(world.asked(), ["n1"]);
}

#[test]
fn a_notice_that_nobody_takes_up_is_withdrawn_after_two_minutes() {
    let mut world = World::new(2, "1");
    world.settle();
    world.wait(119);
    assert_eq!(world.asked(), ["n0"]);
    world.wait(1);
    assert_eq!(world.asked(), ["n1"]);
    assert_eq!(world.held(), ["n0 Unanswered"]);
}

#[test]
fn a_node_that_begins_just_as_its_notice_is_withdrawn_keeps_its_turn() {
    let mut world = World::new(2, "1");
    world.settle();
    world.wait(120);
    let withdrawal = world.write_status(GROUP);
    world.answer("n0", "draining", "");
    world.write_notices(withdrawal);
    assert_eq!(world.asked(), ["n0"]);
}

#[test]
fn a_turn_that_was_written_down_gets_its_notice_from_the_next_leader_unless_paused() {
    for (paused, expected) in [(false, &["n0"][..]), (true, &[])] {
        let mut world = World::new(2, "2");
        assert_eq!(world.write_status(GROUP).len(), 1);
        world.edit(json!({"paused": paused}));
        assert_eq!(world.asked(), expected);
        assert_eq!(world.status().turns.len(), expected.len());
    }
}

#[test]
fn nodes_that_are_not_ready_or_busy_count_against_the_budget() {
    let mut world = World::proven(4, "2");
    world.set_ready("first", "False");
    world.annotate("n0", REQUEST, Some("1.34"));
    assert_eq!(world.asked(), NOBODY);
    assert_contains(world.ready(), "the budget of 2 is used up");
    assert_eq!(world.held(), ["n0 Busy"]);
    world.set_ready("n3", "False");
    assert_eq!(world.asked(), ["n3"], "its own turn takes nothing more away");
}

#[test]
fn a_blocked_node_makes_way_and_is_asked_ever_less_often() {
    let mut world = World::new(2, "1");
    world.settle();
    world.answer("n0", "blocked", "a budget protects web-1");
    assert_eq!(world.asked(), ["n1"]);
    world.succeed("n1");
    assert_contains(
        world.ready(),
        "Blocked: 1 of 2 nodes are current, 1 blocked; n0: a budget protects web-1",
    );
    for delay in [15, 30, 60, 120, 240, 480, 600, 600] {
        world.wait(delay - 1);
        assert_eq!(world.asked(), NOBODY);
        world.wait(1);
        assert_eq!(world.asked(), ["n0"]);
        world.answer("n0", "blocked", "");
        world.settle();
    }
    world.edit(budget("2"));
    assert_eq!(world.asked(), ["n0"]);
}

#[test]
fn a_success_that_changes_nothing_proves_nothing_and_the_second_is_a_failure() {
    let mut world = World::new(1, "1");
    for phase in ["rebooted", "blocked", "rebooted"] {
        world.wait(600);
        assert_eq!(world.asked(), ["n0"]);
        world.answer("n0", phase, "");
        assert_eq!(world.status().proven_revision, None);
    }
    assert_contains(world.ready(), "twice reported success, and still needs the settings");
}

#[test]
fn a_zone_keeps_one_node_in_service_and_a_zone_of_one_takes_its_turn() {
    let mut world = World::proven(6, "100%");
    world.set_zone(&["n0", "n1"], "pair");
    world.set_zone(&["n2"], "alone");
    world.set_zone(&["n3", "n4"], "half-offline");
    world.set_ready("n4", "Unknown");
    assert_eq!(world.asked(), ["n0", "n2", "n3", "n5"]);
    world.answer("n0", "rebooting", "");
    world.set_ready("n0", "Unknown");
    assert!(!world.asked().contains(&"n1".into()), "a reboot does not make it a zone of one");
    world.set_ready("n0", "True");
    world.succeed("n0");
    assert!(world.asked().contains(&"n1".into()));
}

#[test]
fn a_zone_spans_groups_and_a_cordoned_node_does_not_serve_it() {
    let mut world = World::new(1, "1");
    world.add_group("tills");
    world.add_node("t0", "tills");
    world.set_zone(&["n0", "t0"], "high-street");
    assert_eq!(world.asked(), ["n0"]);
    world.succeed("n0");
    world.change("n0", |node| node.spec.get_or_insert_default().unschedulable = Some(true));
    assert_eq!(world.asked(), NOBODY);
    assert_eq!(world.cluster.groups["tills"].status.held_nodes[0].reason, "LastInZone");
    world.change("n0", |node| node.spec = None);
    assert_eq!(world.asked(), ["t0"]);
}

#[test]
fn a_pause_lets_a_turn_go_on_and_starts_no_other() {
    let mut world = World::new(2, "2");
    world.settle();
    world.edit(json!({"paused": true}));
    assert_eq!(world.asked(), ["n0"]);
    world.succeed("n0");
    assert_eq!(world.ready(), "Paused: 1 of 2 nodes are current, 1 pending");
    world.edit(json!({"paused": false}));
    assert_eq!(world.asked(), ["n1"]);
}

#[test]
fn nodes_that_opt_out_or_are_skipped_do_not_keep_a_group_from_being_ready() {
    let mut world = World::new(4, "1");
    world.label("n1", HOSTNAME, "till-3.example.com");
    world.edit(json!({"skipNodes": ["n0", "TILL-3"]}));
    world.set_ready("n0", "False");
    world.publish("n2", &NodeState { management: Management::Local, ..state_with(None) });
    assert_eq!(world.asked(), ["n3"]);
    world.succeed("n3");
    assert!(world.status().is(READY));
    assert_eq!(world.held(), ["n0 SkipNodes", "n1 SkipNodes", "n2 ManagedLocally"]);
}

#[test]
fn nodes_that_cannot_be_changed_are_named_and_keep_a_group_from_being_ready() {
    let mut world = World::new(5, "100%");
    world.annotate("n0", DO_NOT_DISRUPT, Some("true"));
    world.annotate("n1", NODE_STATE, None);
    world.label("n2", "role", "till");
    world.add_group("tills");
    world.edit_group("tills", json!({"nodeSelector": {"matchLabels": {"role": "till"}}}));
    world.publish("n3", &NodeState { packaged: true, ..state_with(None) });
    let binary = json!({"url": "https://example.com/nodegraft", "sha256": "b".repeat(64)});
    world.edit(json!({"agent": {"amd64": binary}}));
    world.annotate("n4", NODE_STATE, None);
    world.change("n4", |node| {
        node.status.as_mut().unwrap().conditions.as_mut().unwrap().truncate(1)
    });

    assert_eq!(world.asked(), NOBODY);
    assert_eq!(
        world.held(),
        ["n0 DoNotDisrupt", "n1 AgentTooOld", "n2 InTwoGroups", "n3 Unsuitable"]
    );
    assert_contains(world.ready(), "Blocked: 0 of 4 nodes");
    assert_eq!(world.cluster.groups["tills"].status.held_nodes[0].reason, "InTwoGroups");
}

#[test]
fn a_bad_spec_is_reported_before_any_node_is_asked() {
    let window =
        json!({"nodes": "0", "schedule": "0 25 * * *", "duration": "1h", "reasons": ["Empty"]});
    for (keys, words) in [
        (json!({"config": {"kublet": {"flags": ["--v=2"]}}}), "kublet"),
        (
            json!({"config": {"node": {"labels": {"role": "x"}}}}),
            "which the group tills selects on",
        ),
        (json!({"version": "1.35"}), "the control plane is at 1.34"),
        (json!({"version": "1.30"}), "the control plane is at 1.34"),
        (json!({"disruption": {"budgets": [window]}}), "\"25\" is not a value from 0 to 23"),
        (json!({"terminationGracePeriod": "soon"}), "terminationGracePeriod"),
        (json!({"nodeSelector": {"fleet": "shops"}}), "it has the key \"fleet\""),
    ] {
        let mut world = World::new(2, "1");
        world.add_group("tills");
        let term = json!({"key": "role", "operator": "Exists"});
        world.edit_group("tills", json!({"nodeSelector": {"matchExpressions": [term]}}));
        world.edit(keys);
        assert_eq!(world.asked(), NOBODY);
        assert!(world.ready().starts_with("InvalidSpec") && world.status().is(STALLED));
        assert_contains(world.ready(), words);
    }
}

#[test]
fn a_version_waits_for_the_control_plane() {
    let mut world = World::new(1, "1");
    world.edit(json!({"version": "1.35"}));
    assert_eq!(world.asked(), NOBODY);
    world.cluster.version = Some(Minor(1, 35));
    assert_eq!(world.asked(), ["n0"]);
}

#[test]
fn a_notice_goes_with_its_group_or_its_nodes_membership() {
    let endings: [fn(&mut World); 4] = [
        |world| world.cluster.groups.clear(),
        |world| world.label("n0", "fleet", "none"),
        |world| world.edit(json!({"skipNodes": ["n0"]})),
        |world| world.delete_node("n0"),
    ];
    for end in endings {
        let mut world = World::new(1, "1");
        assert_eq!(world.asked(), ["n0"]);
        end(&mut world);
        assert_eq!(world.asked(), NOBODY);
        assert!(world.cluster.groups.values().all(|group| group.status.turns.is_empty()));
    }
}

#[test]
fn a_node_cannot_give_itself_a_turn_or_fail_outside_one() {
    let mut world = World::new(3, "2");
    world.settle();
    let id = world.status().turns[0].id.clone();
    world.annotate("n1", REQUEST, Some(&json!({"group": GROUP, "id": id}).to_string()));
    let lie = json!({"id": id, "phase": "failed", "message": ""});
    world.annotate("n2", PROGRESS, Some(&lie.to_string()));
    assert_eq!(world.asked(), ["n0"]);
    assert!(!world.status().is(STALLED));
}

#[test]
fn a_nodes_text_is_clipped_and_cleaned() {
    let mut world = World::new(1, "1");
    let text = format!("\u{1b}[2J\n\u{202e}{}", "é".repeat(100_000));
    for phase in [text.as_str(), "failed"] {
        world.settle();
        world.answer("n0", phase, &text);
        let status = json!(world.status()).to_string();
        assert!(status.len() < 6000 && status.contains("[2J  é"), "{status}");
        assert!(!status.contains("\\u001b") && !status.contains("\\n"), "{status}");
    }
}

#[test]
fn the_status_of_a_large_group_stays_small() {
    let mut world = World::proven(1300, "100%");
    for _ in 0..7 {
        let asked = world.asked();
        assert!(asked.len() <= 200);
        asked.iter().for_each(|name| world.answer(name, "blocked", &"x".repeat(2000)));
    }
    let status = world.status();
    assert_eq!((status.retries.len(), status.held_nodes.len()), (1000, 50));
    assert!(json!(status).to_string().len() < 200_000);
}

#[test]
fn a_phase_can_wait_for_a_later_write_and_an_outcome_cannot() {
    let mut world = World::new(2, "1");
    let before = world.status();
    world.answer("n0", "draining", "");
    assert!(!is_urgent(&before, &world.status()));
    world.succeed("n0");
    assert!(is_urgent(&before, &world.status()));
}
