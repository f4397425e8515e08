use std::time::Duration;

use model::paths;
use model::resource::{Id, Kind};
use nodegraft_engine::ops::Platform;
use nodegraft_engine::state::RemovedBy;

use crate::fake::*;

fn pause(machine: &Machine, length: Duration) {
    machine.run(async |process| process.state().pause(process.now(), length).await).unwrap();
}

#[test]
fn a_healthy_node_is_left_untouched() {
    let machine = Machine::joined();
    let before = machine.ledger();
    for health in [machine.daemon(), machine.repair(), machine.status()] {
        assert!(health.healthy && health.repaired.is_empty());
    }
    assert_eq!(machine.world().take_effects(), [""; 0]);
    assert_eq!(machine.ledger(), before);
}

#[test]
fn status_lists_the_drift_that_repair_then_removes() {
    let machine = Machine::joined();
    machine.delete(paths::KUBELET_CONFIG);
    let status = machine.status();
    assert_eq!(drift(&status), [paths::KUBELET_CONFIG, paths::KUBELET_UNIT]);
    assert!(!status.healthy);
    assert_eq!(machine.world().take_effects(), [""; 0]);
    assert_eq!(machine.daemon().repaired, status.drift);
    machine.assert_in_service(OLD);
}

#[test]
fn whatever_is_lost_comes_back() {
    let joined = Machine::joined();
    let in_place = joined.world().resources.clone();
    // systemd starts the daemon, and no repair does.
    for id in in_place.keys().filter(|id| **id != Id::unit(paths::AGENT_UNIT)) {
        let machine = joined.copy();
        machine.world().resources.remove(id);
        machine.daemon();
        assert_eq!(machine.world().resources, in_place, "after the loss of {id}");
        machine.assert_in_service(OLD);
    }
}

#[test]
fn in_report_mode_only_an_operator_repairs() {
    let machine = Machine::joined_with("  repair: {mode: report}\n");
    machine.delete(KUBECTL);
    assert_eq!(drift(&machine.daemon()), [KUBECTL]);
    assert!(!machine.has_file(KUBECTL));
    assert!(machine.repair().healthy);
    assert!(machine.has_file(KUBECTL));
}

#[test]
fn when_disabled_the_daemon_waits_for_the_mode_to_change() {
    let machine = Machine::joined_with("  repair: {mode: disabled}\n");
    machine.delete(KUBECTL);
    assert_eq!(drift(&machine.daemon()), [""; 0]);
    assert_eq!(drift(&machine.status()), [KUBECTL]);
    machine.edit_config("");
    machine.daemon();
    assert!(machine.has_file(KUBECTL));
}

#[test]
fn a_pause_holds_until_it_runs_out_or_is_ended() {
    let machine = Machine::joined();
    pause(&machine, 10 * MINUTE);
    machine.delete(KUBECTL);
    machine.world().resources.remove(&Id::unit(paths::KUBELET_UNIT));
    machine.wait(9 * MINUTE);
    assert!(machine.daemon().paused_until.is_some());
    assert_eq!(machine.world().take_effects(), [""; 0]);

    let resumed = machine.copy();
    resumed.state.end_pause().unwrap();
    machine.wait(2 * MINUTE);
    for machine in [machine, resumed] {
        assert_eq!(machine.daemon().paused_until, None);
        machine.assert_in_service(OLD);
    }
}

#[test]
fn a_repair_that_keeps_recurring_backs_off_and_stops_no_other() {
    let machine = Machine::joined();
    for _ in 0..3 {
        machine.delete(KUBECTL);
        assert!(machine.daemon().healthy);
    }
    machine.delete(KUBECTL);
    machine.delete(OWNERS_FILE);
    let health = machine.daemon();
    assert_eq!(problems(&health), [format!("the repair of file {KUBECTL} keeps recurring")]);
    assert_eq!(drift(&health), [KUBECTL]);
    assert!(machine.has_file(OWNERS_FILE));
    assert_eq!(machine.status().problems, health.problems);

    assert!(machine.copy().repair().healthy);
    machine.wait(MINUTE);
    assert!(machine.daemon().healthy);
}

#[test]
fn a_failed_repair_says_why_and_does_the_rest() {
    let machine = Machine::joined();
    machine.delete(KUBECTL);
    machine.delete(OWNERS_FILE);
    machine.world().faults.unwritable.insert(Id::file(KUBECTL));
    for health in [machine.daemon(), machine.status()] {
        assert_eq!(problems(&health), [format!("cannot write {KUBECTL}")]);
        assert_eq!(drift(&health), [KUBECTL]);
    }
}

#[test]
fn a_resource_that_cannot_be_observed_is_reported_and_left() {
    let machine = Machine::joined();
    machine.delete(OWNERS_FILE);
    machine.world().faults.unreadable.insert(Id::file(KUBECTL));
    for health in [machine.daemon(), machine.status()] {
        assert_eq!(problems(&health), [format!("cannot read {KUBECTL}")]);
    }
    assert_eq!(machine.world().take_effects(), [format!("write file {OWNERS_FILE}")]);
}

#[test]
fn a_stuck_change_is_given_up_and_later_drift_is_repaired() {
    let machine = Machine::joined();
    machine.world().resources.remove(&Id::packages());
    machine.world().faults.hanging.insert(Id::packages());
    assert_eq!(problems(&machine.daemon()), ["cannot install packages system"]);
    machine.delete(KUBECTL);
    assert!(!machine.daemon().healthy);
    assert!(machine.has_file(KUBECTL));
}

#[test]
fn swap_that_would_not_fit_stays_on_now_and_at_kubelets_next_start() {
    let machine = Machine::joined();
    machine.world().turn_swap_on();
    machine.world().faults.swap_does_not_fit = true;
    assert_eq!(problems(&machine.daemon()), ["swap does not fit"]);
    assert_eq!(machine.world().take_effects(), [""; 0]);

    machine.world().faults.swap_does_not_fit = false;
    assert!(machine.daemon().healthy);
    assert!(machine.world().resources.keys().any(|id| id.kind == Kind::SwapLines));
}

#[test]
fn a_deleted_node_is_registered_again_unless_the_hub_refuses_it() {
    let machine = Machine::joined();
    machine.world().node = None;
    machine.world().faults.hub_refuses = true;
    assert_eq!(problems(&machine.daemon()), ["the hub refuses"]);
    assert!(machine.world().node.is_none());

    machine.world().faults.hub_refuses = false;
    machine.daemon();
    assert!(machine.world().node.is_some());
}

#[test]
fn a_removed_node_is_kept_out_even_in_a_pause_and_by_an_operators_repair() {
    let machine = Machine::joined();
    pause(&machine, MINUTE);
    machine.state.retire(RemovedBy::Hub).unwrap();
    machine.delete(KUBECTL);
    machine.daemon();
    assert!(!machine.world().runs(paths::KUBELET_UNIT));
    machine.repair();
    assert!(!machine.world().runs(paths::KUBELET_UNIT));
    assert!(!machine.has_file(KUBECTL));
}

#[test]
fn a_new_ca_restarts_kubelet_but_not_in_a_pause() {
    let machine = Machine::joined();
    pause(&machine, MINUTE);
    machine.world().ca = "NEW CA\n".into();
    assert_eq!(machine.daemon().problems.len(), 1);
    assert_eq!(machine.world().take_effects(), [""; 0]);

    machine.wait(2 * MINUTE);
    machine.daemon();
    let written = format!("write file {}", paths::CLUSTER_CA);
    assert_in_order(&machine.world().take_effects(), &[&written, "restart kubelet"]);
    machine.daemon();
    assert_eq!(machine.world().take_effects(), [""; 0]);
}
