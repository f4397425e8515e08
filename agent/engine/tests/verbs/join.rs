use identity::Intent;
use model::health::State;
use model::nvidia::{self, Card};
use model::paths;
use model::resource::{Id, Kind};
use nodegraft_engine::ops::repair::{self, Caller};
use nodegraft_engine::ops::{join, upgrade};
use nodegraft_engine::state::RemovedBy;

use crate::fake::*;
use crate::samples;

const WITH_GPUS: &str = "  nvidia: {install: true}\n";

fn add_gpu(machine: &Machine) {
    let h100 =
        Card { address: "0000:01:00.0".into(), device: 0x2330, subsystem_device: 0, driver: None };
    machine.world().facts.nvidia.cards.push(h100);
}

#[test]
fn a_first_join_begins_with_what_lets_a_boot_finish_it() {
    let machine = Machine::new();
    machine.init("").unwrap();
    let effects = machine.world().take_effects();
    let kubelet = format!("write file {}", paths::KUBELET);
    assert_in_order(
        &effects,
        &["register", "write autostart nodegraft", &kubelet, "start kubelet", "start nodegraft"],
    );
    assert_in_order(&effects, &["start containerd", "start kubelet"]);
    machine.daemon();
    machine.assert_in_service(OLD);
}

#[test]
fn a_second_join_changes_and_saves_nothing() {
    let machine = Machine::joined();
    let before = machine.ledger();
    assert_eq!(machine.init(""), Ok(0));
    assert_eq!(machine.world().take_effects(), [""; 0]);
    assert_eq!(machine.ledger(), before);
}

#[test]
fn a_dry_run_lists_the_changes_and_leaves_no_trace() {
    let machine = Machine::new();
    let config = samples::config("");
    let preview =
        machine.run(async |process| join::preview(process, &config, Intent::Unstated).await);
    assert_eq!(machine.world().take_effects(), [""; 0]);
    assert_eq!(machine.state.path("/").read_dir().unwrap().count(), 0);
    assert_eq!(machine.init(""), Ok(preview.unwrap().changes.len()));
}

#[test]
fn configuring_starts_nothing_and_a_join_then_finishes() {
    let machine = Machine::new();
    let config = samples::config("");
    machine.run(async |process| join::configure(process, &config, Intent::Unstated).await).unwrap();
    assert!(machine.has_file(paths::KUBELET_CONFIG));
    assert!(
        !machine.world().resources.keys().any(|id| matches!(id.kind, Kind::Unit | Kind::Autostart))
    );
    machine.init("").unwrap();
    assert_eq!(machine.world().running_kubelet(), Some(OLD));
}

#[test]
fn a_refusal_by_preflight_changes_nothing() {
    let machine = Machine::new();
    machine.world().turn_swap_on();
    machine.world().faults.swap_does_not_fit = true;
    assert_eq!(machine.init(""), Err(problem("swap does not fit")));
    assert_eq!(machine.world().take_effects(), ["register"]);
}

#[test]
fn a_failure_holds_back_only_what_needs_it_and_the_join_does_not_count() {
    let machine = Machine::new();
    machine.world().faults.unwritable.insert(Id::file(paths::KUBELET_CONFIG));
    assert!(machine.init("").unwrap_err().what.contains(paths::KUBELET_CONFIG));
    assert!(machine.world().runs(paths::CONTAINERD_UNIT));
    assert!(!machine.world().runs(paths::KUBELET_UNIT));
    assert_eq!(machine.status().state, State::Joining);
}

#[test]
fn settings_that_kubelet_exits_with_are_rolled_back() {
    let machine = Machine::joined_with(&max_pods(50));
    let before = machine.config_file();
    let failure = machine.init(&fatal_setting()).unwrap_err();
    assert_eq!(failure.what, "the new settings failed, and were rolled back");
    assert_eq!(machine.config_file(), before);
    machine.assert_in_service(OLD);
}

#[test]
fn they_are_rolled_back_with_a_change_of_the_proxy_too() {
    let machine = Machine::joined();
    let before = machine.config_file();
    let edit = fatal_setting() + "  proxy: {https: 'http://proxy.test:3128'}\n";
    assert_eq!(
        machine.init(&edit).unwrap_err().what,
        "the new settings failed, and were rolled back"
    );
    assert_eq!(machine.config_file(), before);
    machine.assert_in_service(OLD);
}

#[test]
fn a_rollback_leaves_a_file_that_was_edited_in_place_to_its_editor() {
    let machine = Machine::joined();
    machine.edit_config(&fatal_setting());
    machine.init(&fatal_setting()).unwrap_err();
    assert!(machine.config_file().contains(FATAL_SETTING));
    assert_eq!(machine.world().running_kubelet(), Some(OLD));
}

#[test]
fn drift_that_cannot_be_repaired_does_not_fail_a_rollback() {
    let machine = Machine::joined();
    machine.delete(KUBECTL);
    machine.world().faults.unwritable.insert(Id::file(KUBECTL));
    let failure = machine.init(&fatal_setting()).unwrap_err();
    assert_eq!(failure.what, "the new settings failed, and were rolled back");
    assert_eq!(machine.world().running_kubelet(), Some(OLD));
}

#[test]
fn all_labels_change_in_one_request() {
    let machine = Machine::joined_with("  node: {labels: {a: '1', b: '1'}}\n");
    machine.init("  node: {labels: {b: '2', c: '2'}}\n").unwrap();
    let mut world = machine.world();
    assert_eq!(world.take_effects().iter().filter(|effect| *effect == "patch labels").count(), 1);
    let labels = &world.node.as_ref().unwrap().labels;
    assert_eq!(
        ["a", "b", "c"].map(|key| labels.get(key).map(String::as_str)),
        [None, Some("2"), Some("2")]
    );
}

#[test]
fn a_removed_node_whose_gpus_fail_has_joined_again_all_the_same() {
    let machine = Machine::joined();
    machine.state.retire(RemovedBy::Cluster).unwrap();
    machine.daemon();
    add_gpu(&machine);
    let driver = Id::new(Kind::PackageSet, nvidia::DRIVER);
    machine.world().faults.unwritable.insert(driver.clone());

    assert_eq!(machine.init(WITH_GPUS).unwrap_err().what, "the node has joined without its GPUs");
    assert_eq!(machine.state.retirement(), None);
    assert_eq!(machine.world().running_kubelet(), Some(OLD));

    machine.world().faults.unwritable.clear();
    machine.daemon();
    assert!(machine.world().has(&driver));
}

#[test]
fn an_upgrade_leaves_the_gpus_alone() {
    let machine = Machine::new();
    add_gpu(&machine);
    machine.world().faults.unwritable.insert(Id::new(Kind::PackageSet, nvidia::DRIVER));
    machine.init(WITH_GPUS).unwrap_err();
    machine.world().faults.unwritable.clear();
    machine.upgrade(&upgrade_to(NEW, None)).unwrap();
    assert!(!machine.world().runs(paths::GPU_UNIT));
}

#[test]
fn the_daemon_finishes_a_join_but_takes_no_removal_back() {
    let machine = Machine::new();
    machine.kill_at("start kubelet", async |process| init(process, "").await);
    let removed = machine.copy();
    machine.daemon();
    assert_eq!(machine.status().state, State::Joined);

    removed.state.retire(RemovedBy::Cluster).unwrap();
    assert_eq!(problems(&removed.daemon()), ["this node has been removed from its cluster"]);
    assert!(!removed.world().runs(paths::KUBELET_UNIT));
}

#[test]
fn a_join_waits_for_an_unfinished_upgrade() {
    let machine = Machine::joined();
    let options = upgrade_to(NEW, None);
    machine.kill_at("cordon", async |process| upgrade::upgrade(process, &options).await);
    assert_eq!(machine.init("").unwrap_err().what, "an upgrade of this node has not finished");
}

#[test]
fn the_daemon_waits_for_a_driver_build_however_long_it_takes() {
    let machine = Machine::joined();
    add_gpu(&machine);
    let driver = Id::new(Kind::PackageSet, nvidia::DRIVER);
    machine.world().faults.hanging.insert(driver);
    machine.edit_config(WITH_GPUS);
    let caller = Caller::Daemon(None);
    let has_ended = machine.run_in_daemon(async |process| {
        tokio::time::timeout(60 * MINUTE, repair::run(process, &caller)).await.is_ok()
    });
    assert!(!has_ended);
}
