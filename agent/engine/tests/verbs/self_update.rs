use model::resource::Id;
use model::{Digest, Result, paths};
use nodegraft_engine::ops::self_update::{self, Replaced};

use crate::fake::*;

fn update(machine: &Machine, binary: &str) -> Result<Replaced> {
    machine.run(async |process| self_update::replace(process, &update_to(binary)).await)
}

#[track_caller]
pub fn assert_settled_on(machine: &Machine, binary: &str) {
    assert_eq!(machine.daemon().repaired, []);
    machine.assert_in_service(OLD);
    let world = machine.world();
    assert_eq!(world.installed_binary(), Some(Digest::of(binary)));
    assert!(!world.guard_is_armed);
}

#[test]
fn a_good_binary_takes_over_under_a_guard_and_restarts_only_its_own_units() {
    let machine = Machine::joined();
    assert!(update(&machine, "new").unwrap().changed);
    assert_eq!(
        machine.world().take_effects(),
        [
            "keep previous",
            "start guard",
            "write file /usr/bin/nodegraft",
            "restart nodegraft.service",
            "judge",
            "stop guard",
            "remove guard"
        ]
    );
    assert_settled_on(&machine, "new");
    assert!(!update(&machine, "new").unwrap().changed);
    assert_eq!(machine.world().take_effects(), [""; 0]);
}

#[test]
fn a_binary_that_does_not_work_is_rolled_back() {
    let machine = Machine::joined();
    machine.world().faults.broken_binaries.insert(Digest::of("new"));
    assert!(update(&machine, "new").err().unwrap().what.ends_with("was rolled back"));
    assert_settled_on(&machine, "nodegraft");
}

#[test]
fn a_binary_that_was_copied_into_place_by_hand_is_recorded_and_tried() {
    let machine = Machine::joined();
    machine.world().resources.insert(Id::file(paths::AGENT), file("new", 0o755));
    assert!(update(&machine, "new").unwrap().changed);
    assert_in_order(&machine.world().take_effects(), &["restart nodegraft", "judge"]);
    assert_settled_on(&machine, "new");
}

#[test]
fn the_rollback_needs_neither_the_facts_nor_a_ledger_that_it_can_read() {
    let machine = Machine::joined();
    machine
        .kill_at("judge", async |process| self_update::replace(process, &update_to("new")).await);
    for copy in ["ledger.json", "ledger.copy.json"] {
        std::fs::write(machine.state.path(paths::STATE_DIR).join(copy), r#"{"format": 99}"#)
            .unwrap();
    }
    machine.world().faults.facts_are_unreadable = true;
    machine.run(async |process| self_update::restore(process).await).unwrap();
    machine.world().faults.facts_are_unreadable = false;
    assert_settled_on(&machine, "nodegraft");
}

#[test]
fn the_old_binary_is_kept_until_it_is_back() {
    let machine = Machine::joined();
    machine
        .kill_at("judge", async |process| self_update::replace(process, &update_to("new")).await);
    machine.world().faults.unwritable.insert(Id::file(paths::AGENT));
    machine.run(async |process| self_update::restore(process).await).unwrap_err();
    assert!(machine.world().guard_is_armed);
    assert!(machine.world().runs(paths::AGENT_UNIT));

    machine.world().faults.unwritable.clear();
    machine.run(async |process| self_update::restore(process).await).unwrap();
    assert_settled_on(&machine, "nodegraft");
}

#[test]
fn the_guard_goes_on_when_the_commands_own_rollback_fails() {
    let machine = Machine::joined();
    machine.world().resources.insert(Id::file(paths::AGENT), file("damaged", 0o755));
    machine.world().faults.unwritable.insert(Id::file(paths::AGENT));
    assert!(update(&machine, "new").err().unwrap().what.ends_with("and so did the rollback"));
    assert!(!machine.world().effects.contains(&"stop guard".into()));
}

#[test]
fn a_packages_binary_is_not_touched_whatever_an_earlier_run_has_left() {
    let machine = Machine::joined();
    machine.world().previous_binary = Some(Digest::of("stale"));
    machine.world().facts.packaged = true;
    assert_eq!(update(&machine, "new").err().unwrap().cause, "a package owns it");
    assert_eq!(machine.world().take_effects(), [""; 0]);
}
