use std::collections::BTreeMap;

use model::health::State;
use model::resource::{Id, Kind, Observed};
use model::{Result, paths};
use nodegraft_engine::ops::uninstall::{self, Removed, UninstallOptions};
use nodegraft_engine::ops::upgrade;

use crate::fake::*;

pub fn uninstall(machine: &Machine, options: &UninstallOptions) -> Result<Removed> {
    machine.run(async |process| uninstall::uninstall(process, options).await)
}

/// Packages and loaded modules stay by design.
#[track_caller]
pub fn assert_as_new(machine: &Machine) {
    let mut left: BTreeMap<Id, Observed> = machine.world().resources.clone();
    left.retain(|id, _| !matches!(id.kind, Kind::Packages | Kind::PackagedBinary | Kind::Module));
    assert_eq!(left, World::default().resources);
    assert!(!machine.world().is_registered);
    assert!(!machine.state.path(paths::CONFIG).exists());
    assert_eq!(machine.status().state, State::Absent);
}

#[test]
fn it_leaves_the_cluster_first_and_restores_what_the_owner_had() {
    let machine = Machine::joined();
    machine.world().pods.push(pod("web"));
    let removed = uninstall(&machine, &uninstall_with_drain()).unwrap();
    assert_eq!(removed.node_name.as_deref(), Some(NODE_NAME));
    let effects = machine.world().take_effects();
    assert_eq!(effects[..4], ["cordon", "evict web", "deregister", "stop kubelet.service"]);
    assert_in_order(
        &effects,
        &[
            "revert unit containerd",
            "revert file /usr/bin/kubelet",
            "revert file /usr/bin/nodegraft",
        ],
    );
    assert_as_new(&machine);
    assert!(!uninstall(&machine, &uninstall_with_drain()).unwrap().found_something);
}

#[test]
fn it_refuses_while_workloads_run_whether_the_cluster_answers_or_not() {
    for api_is_down in [false, true] {
        let machine = Machine::joined();
        machine.world().pods.push(pod("web"));
        machine.world().faults.api_is_down = api_is_down;
        let mut options = UninstallOptions { drain: false, ..uninstall_with_drain() };
        assert!(uninstall(&machine, &options).err().unwrap().cause.contains("default/web"));
        assert_eq!(machine.world().take_effects(), [""; 0]);

        options.ignore_workloads = true;
        uninstall(&machine, &options).unwrap();
        assert_as_new(&machine);
    }
}

#[test]
fn without_aws_it_is_called_off_with_the_node_intact() {
    let machine = Machine::joined();
    machine.world().faults.aws_is_down = true;
    let failure = uninstall(&machine, &uninstall_with_drain()).err().unwrap();
    assert_eq!(failure.what, "the uninstall has stopped, with the node intact");
    machine.assert_in_service(OLD);
}

#[test]
fn the_daemon_retries_the_uncordon_of_one_that_was_called_off() {
    let machine = Machine::joined();
    machine.world().faults.aws_is_down = true;
    machine.world().faults.uncordon_fails = true;
    uninstall(&machine, &uninstall_with_drain()).err().unwrap();
    assert_eq!(problems(&machine.daemon()), ["cannot uncordon the node"]);
    machine.world().faults.uncordon_fails = false;
    machine.daemon();
    machine.assert_in_service(OLD);

    machine.world().set_cordoned(true);
    machine.daemon();
    assert!(machine.world().is_cordoned());
}

#[test]
fn an_upgrade_that_it_has_displaced_goes_on_when_it_is_called_off() {
    let machine = Machine::joined();
    let options = upgrade_to(NEW, None);
    machine.kill_at("cordon", async |process| upgrade::upgrade(process, &options).await);
    machine.world().faults.aws_is_down = true;
    uninstall(&machine, &uninstall_with_drain()).err().unwrap();
    machine.daemon();
    machine.assert_in_service(NEW);
}

#[test]
fn a_revert_that_fails_stops_it_with_the_daemon_there_to_go_on() {
    let machine = Machine::joined();
    machine.world().faults.unwritable.insert(Id::file(OWNERS_FILE));
    uninstall(&machine, &uninstall_with_drain()).err().unwrap();
    assert!(machine.world().has(&Id::new(Kind::Autostart, paths::AGENT_UNIT)));
    machine.world().faults.unwritable.clear();
    machine.daemon();
    assert_as_new(&machine);
}
