//! Each verb is killed before and after each of its effects, and somebody else finishes it.

use model::health::State;
use model::resource::{Id, Kind};
use model::{Digest, paths};
use nodegraft_engine::ops::{self_update, uninstall, upgrade};

use crate::fake::*;
use crate::samples;
use crate::self_update::assert_settled_on;
use crate::uninstall::{assert_as_new, uninstall};

/// Has `check` look at a copy of `start` for each step at which `command` can be killed.
pub fn at_every_step<T>(
    start: &Machine,
    command: impl AsyncFn(&Process) -> T,
    check: impl Fn(&Machine),
) {
    for steps in 0.. {
        let machine = start.copy();
        if !machine.kill_after(steps, &command) {
            assert!(steps > 4, "it has ended with next to no effect");
            return;
        }
        #[expect(clippy::print_stdout, reason = "a failing test shows the last of these")]
        {
            println!("killed after {steps} steps and {:?}", machine.world().effects.last());
        }
        check(&machine);
    }
}

/// systemd starts the daemon if it is enabled. Says whether it is.
fn boot(machine: &Machine) -> bool {
    let is_enabled = machine.world().has(&Id::new(Kind::Autostart, paths::AGENT_UNIT));
    if is_enabled {
        machine.world().start(paths::AGENT_UNIT);
        machine.daemon();
    }
    is_enabled
}

fn with_pods() -> Machine {
    let machine = Machine::joined();
    machine.world().pods = vec![pod("web"), pod("database")];
    machine
}

#[test]
fn a_join_is_finished_by_the_next_boot_or_has_hardly_begun() {
    let command = async |process: &Process| init(process, "").await;
    at_every_step(&Machine::new(), command, |machine| {
        if !boot(machine) {
            assert!(!machine.has_file(paths::KUBELET));
            machine.init("").unwrap();
            machine.daemon();
        }
        machine.assert_in_service(OLD);
    });
}

#[test]
fn a_join_that_was_cut_off_is_undone_by_an_uninstall() {
    let command = async |process: &Process| init(process, "").await;
    at_every_step(&Machine::new(), command, |machine| {
        uninstall(machine, &uninstall_with_drain()).unwrap();
        assert_as_new(machine);
    });
}

#[test]
fn new_settings_end_up_whole_or_not_at_all() {
    let edit = max_pods(77);
    let command = async |process: &Process| init(process, &edit).await;
    at_every_step(&Machine::joined(), command, |machine| {
        boot(machine);
        machine.assert_in_service(OLD);
        assert_eq!(machine.kubelet_config().contains("77"), machine.config_file().contains("77"));
    });
}

#[test]
fn settings_that_kubelet_exits_with_never_stay_in_force() {
    let edit = fatal_setting();
    let command = async |process: &Process| init(process, &edit).await;
    at_every_step(&Machine::joined(), command, |machine| {
        boot(machine);
        assert_eq!(machine.world().running_kubelet(), Some(OLD));
        assert!(!machine.kubelet_config().contains(FATAL_SETTING));
    });
}

#[test]
fn an_upgrade_is_finished_by_the_daemon_or_by_a_second_run() {
    let options = upgrade_to(NEW, Some(samples::config(&max_pods(77))));
    let command = async |process: &Process| upgrade::upgrade(process, &options).await;
    at_every_step(&with_pods(), command, |machine| {
        let again = machine.copy();
        again.upgrade(&options).unwrap();
        again.assert_in_service(NEW);

        let has_begun = machine.status().state == State::Upgrading;
        boot(machine);
        machine.assert_in_service(if has_begun { NEW } else { OLD });
        assert_eq!(machine.world().pods.is_empty(), has_begun);
        assert_eq!(machine.config_file().contains("77"), has_begun);
    });
}

#[test]
fn an_upgrade_that_fails_is_rolled_back_by_the_daemon() {
    let start = with_pods();
    start.world().faults.broken_kubelets.insert(NEW);
    let options = upgrade_to(NEW, None);
    let command = async |process: &Process| upgrade::upgrade(process, &options).await;
    at_every_step(&start, command, |machine| {
        boot(machine);
        machine.assert_in_service(OLD);
    });
}

#[test]
fn an_agent_upgrade_is_taken_back_unless_it_was_proved() {
    for works in [true, false] {
        let start = Machine::joined();
        if !works {
            start.world().faults.broken_binaries.insert(Digest::of("new"));
        }
        let options = update_to("new");
        let command = async |process: &Process| self_update::replace(process, &options).await;
        at_every_step(&start, command, |machine| {
            let is_proved = {
                let world = machine.world();
                works && world.previous_binary.is_none() && world.effects.contains(&"judge".into())
            };
            if machine.world().guard_is_armed {
                machine.run(async |process| self_update::restore(process).await).unwrap();
            }
            assert_settled_on(machine, if is_proved { "new" } else { "nodegraft" });
        });
    }
}

#[test]
fn an_uninstall_is_finished_by_the_next_boot_or_a_second_run() {
    let options = uninstall_with_drain();
    let command = async |process: &Process| uninstall::uninstall(process, &options).await;
    at_every_step(&with_pods(), command, |machine| {
        if !boot(machine) {
            assert!(!machine.has_file(paths::KUBELET));
            uninstall(machine, &options).unwrap();
        }
        assert_as_new(machine);
    });
}
