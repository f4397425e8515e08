use model::health::State;
use model::paths;
use model::resource::Id;
use nodegraft_engine::ops::upgrade;

use crate::fake::*;
use crate::samples;

fn with_pod() -> Machine {
    let machine = Machine::joined();
    machine.world().pods.push(pod("web"));
    machine
}

fn cut_off_at(machine: &Machine, effect: &str) {
    let options = upgrade_to(NEW, None);
    machine.kill_at(effect, async |process| upgrade::upgrade(process, &options).await);
}

fn ask_for_upgrade(machine: &Machine) {
    machine.ask(&NEW.to_string());
}

/// Leaves the node cordoned, with both kubelets mended since.
fn after_a_failed_rollback() -> Machine {
    let machine = Machine::joined();
    machine.world().faults.broken_kubelets = [OLD, NEW].into();
    let failure = machine.upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert!(failure.what.contains("not healthy back at"), "{failure}");
    machine.world().faults.broken_kubelets.clear();
    machine.daemon();
    assert!(machine.world().is_cordoned());
    machine
}

#[test]
fn it_downloads_drains_switches_and_uncordons_and_only_once() {
    let machine = with_pod();
    assert!(machine.upgrade(&upgrade_to(NEW, None)).unwrap().changed);
    let kubelet = format!("write file {}", paths::KUBELET);
    assert_in_order(
        &machine.world().take_effects(),
        &["download", "cordon", "evict web", &kubelet, "restart kubelet", "uncordon"],
    );
    machine.assert_in_service(NEW);
    assert_eq!(machine.world().events[0].reason, "Upgraded");

    assert!(!machine.upgrade(&upgrade_to(NEW, None)).unwrap().changed);
    assert_eq!(machine.world().take_effects(), [""; 0]);
}

#[test]
fn a_dry_run_names_the_changes_and_the_evictions() {
    let machine = with_pod();
    let before = machine.ledger();
    let options = upgrade_to(NEW, None);
    let planned = machine.run(async |process| upgrade::preview(process, &options).await).unwrap();
    assert_eq!(planned.evictions, ["default/web"]);
    assert!(planned.changes.iter().any(|step| step.name == paths::KUBELET));
    assert_eq!(machine.world().take_effects(), [""; 0]);
    assert_eq!(machine.ledger(), before);
}

#[test]
fn drift_that_cannot_be_repaired_does_not_fail_it() {
    let machine = with_pod();
    machine.delete(OWNERS_FILE);
    machine.world().faults.unwritable.insert(Id::file(OWNERS_FILE));
    machine.upgrade(&upgrade_to(NEW, None)).unwrap();
    assert_eq!(machine.world().running_kubelet(), Some(NEW));
    assert!(!machine.world().is_cordoned());
}

#[test]
fn a_file_of_its_own_that_cannot_be_written_rolls_it_back() {
    let machine = with_pod();
    machine.world().faults.unwritable.insert(Id::file(KUBECTL));
    let failure = machine.upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert!(failure.what.contains("was rolled back"), "{failure}");
    machine.assert_in_service(OLD);
}

#[test]
fn it_leaves_on_swap_that_would_not_fit() {
    let machine = with_pod();
    machine.world().turn_swap_on();
    machine.world().faults.swap_does_not_fit = true;
    let mut options = upgrade_to(NEW, None);
    options.evict = false;
    machine.upgrade(&options).unwrap();
    let effects = machine.world().take_effects();
    assert!(!effects.iter().any(|effect| effect.contains("swap")), "{effects:#?}");
    assert_eq!(machine.world().pods.len(), 1);
}

#[test]
fn a_kubelet_that_does_not_run_is_rolled_back_and_taken_once_it_does() {
    let machine = with_pod();
    machine.world().faults.broken_kubelets.insert(NEW);
    let failure = machine.upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert_eq!(failure.what, format!("the upgrade to {NEW} failed, and was rolled back to {OLD}"));
    machine.assert_in_service(OLD);
    assert_eq!(machine.ledger().failed_upgrade, Some(failure));
    assert_eq!(machine.world().events[0].reason, "UpgradeFailed");

    machine.world().faults.broken_kubelets.clear();
    machine.upgrade(&upgrade_to(NEW, None)).unwrap();
    machine.assert_in_service(NEW);
    assert_eq!(machine.ledger().failed_upgrade, None);
}

#[test]
fn settings_that_come_with_it_are_rolled_back_with_it() {
    let machine = Machine::joined();
    let before = machine.config_file();
    machine.upgrade(&upgrade_to(NEW, Some(samples::config(&fatal_setting())))).err().unwrap();
    assert_eq!(machine.config_file(), before);
    machine.assert_in_service(OLD);
}

#[test]
fn an_operators_cordon_stays() {
    for broken in [None, Some(NEW)] {
        let machine = Machine::joined();
        machine.world().set_cordoned(true);
        machine.world().faults.broken_kubelets.extend(broken);
        assert_eq!(machine.upgrade(&upgrade_to(NEW, None)).is_ok(), broken.is_none());
        machine.daemon();
        assert!(machine.world().is_cordoned());
    }
}

#[test]
fn the_cordon_of_a_failed_rollback_is_lifted_by_the_next_upgrade_that_succeeds() {
    for cordons in [true, false] {
        let machine = after_a_failed_rollback();
        let mut options = upgrade_to(NEW, None);
        options.cordon = cordons;
        options.evict = cordons;
        machine.upgrade(&options).unwrap();
        machine.daemon();
        machine.assert_in_service(NEW);
    }
}

#[test]
fn that_cordon_is_the_operators_once_they_have_lifted_it_and_set_it_again() {
    let machine = after_a_failed_rollback();
    machine.world().set_cordoned(false);
    machine.daemon();
    machine.world().set_cordoned(true);
    machine.upgrade(&upgrade_to(NEW, None)).unwrap();
    machine.daemon();
    assert!(machine.world().is_cordoned());
}

#[test]
fn a_failed_uncordon_is_retried_and_the_node_is_repaired_meanwhile() {
    let machine = Machine::joined();
    machine.world().faults.uncordon_fails = true;
    let failure = machine.upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert_eq!(failure.what, "cannot reopen the node after its upgrade");
    machine.delete(OWNERS_FILE);
    assert!(!machine.daemon().healthy);
    assert!(machine.has_file(OWNERS_FILE));

    machine.world().faults.uncordon_fails = false;
    machine.daemon();
    machine.assert_in_service(NEW);
}

#[test]
fn what_says_nothing_about_the_software_rolls_nothing_back() {
    let faults: [fn(&mut Faults); 2] =
        [|faults| faults.api_is_down = true, |faults| faults.facts_are_unreadable = true];
    for arrange in faults {
        let machine = Machine::joined();
        cut_off_at(&machine, "restart kubelet");
        arrange(&mut machine.world().faults);
        assert!(!machine.daemon().healthy);
        assert_eq!(machine.status().state, State::Upgrading);
        machine.world().faults = Faults::default();
        machine.daemon();
        machine.assert_in_service(NEW);
    }
}

#[test]
fn one_that_takes_up_another_applies_its_own_settings_too() {
    let machine = Machine::joined();
    cut_off_at(&machine, "cordon");
    machine.upgrade(&upgrade_to(NEW, Some(samples::config(&max_pods(77))))).unwrap();
    assert!(machine.kubelet_config().contains("\"maxPods\": 77"));
    machine.assert_in_service(NEW);
}

#[test]
fn the_drain_cannot_be_skipped_for_settings_that_need_it_not_even_on_a_second_run() {
    let machine = with_pod();
    let config = samples::config("  kubelet: {config: {cpuManagerPolicy: static}}\n");
    let draining = upgrade_to(NEW, Some(config.clone()));
    let mut skipping = upgrade_to(NEW, Some(config));
    skipping.evict = false;
    let refusal = machine.upgrade(&skipping).err().unwrap();
    assert_eq!(refusal.what, "an edit of the settings needs a drain");
    machine.kill_at("cordon", async |process| upgrade::upgrade(process, &draining).await);
    assert_eq!(machine.upgrade(&skipping).err(), Some(refusal));
    assert_eq!(machine.world().running_kubelet(), Some(OLD));
}

#[test]
fn downloads_that_take_too_long_leave_the_node_unchanged() {
    let machine = Machine::joined();
    machine.world().faults.download_seconds = 3600;
    assert_eq!(
        machine.upgrade(&upgrade_to(NEW, None)).err().unwrap().what,
        "the upgrade has timed out"
    );
    assert_eq!(machine.world().take_effects(), [""; 0]);
    machine.assert_in_service(OLD);
}

#[test]
fn during_its_downloads_the_node_is_repaired_and_an_edit_is_not_undone() {
    let machine = Machine::joined();
    machine.world().faults.download_seconds = 100;
    machine.delete(OWNERS_FILE);
    machine.edit_config(&max_pods(77));
    ask_for_upgrade(&machine);
    machine.daemon();
    let effects = machine.world().take_effects();
    assert_in_order(&effects, &[&format!("write file {OWNERS_FILE}"), "download"]);
    let settings = format!("write file {KUBELET_DROP_IN}");
    assert_eq!(effects.iter().filter(|effect| **effect == settings).count(), 1, "{effects:#?}");
    assert!(machine.kubelet_config().contains("\"maxPods\": 77"));
    machine.assert_in_service(NEW);
}

#[test]
fn a_failure_of_the_self_test_rolls_it_back_unless_that_had_failed_before() {
    let harmful = format!("  kubelet: {{config: {{clusterDNS: [{HARMFUL_SETTING}]}}}}\n");
    let options = upgrade_to(NEW, Some(samples::config(&harmful)));
    let machine = Machine::joined();
    let failure = machine.upgrade(&options).err().unwrap();
    assert!(failure.cause.starts_with("the self-test fails"), "{failure}");
    machine.assert_in_service(OLD);

    machine.world().faults.pods_do_not_work = true;
    machine.upgrade(&upgrade_to(NEW, None)).unwrap();
}

#[test]
fn a_machine_that_has_not_joined_is_pointed_to_init() {
    let failure = Machine::new().upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert!(failure.fix.contains("nodegraft init"));
}

#[test]
fn that_cordon_is_warned_of_until_an_upgrade_to_the_same_version_finds_the_node_working() {
    let machine = after_a_failed_rollback();
    let is_warned_of = || {
        machine.status().warnings.iter().any(|warning| warning.what == "the node is still cordoned")
    };
    machine.world().resources.remove(&Id::unit(paths::KUBELET_UNIT));
    assert_eq!(
        machine.upgrade(&upgrade_to(OLD, None)).err().unwrap().what,
        "the node stays cordoned"
    );
    assert!(is_warned_of());

    machine.daemon();
    assert!(!machine.upgrade(&upgrade_to(OLD, None)).unwrap().changed);
    assert!(!is_warned_of());
    machine.assert_in_service(OLD);
}

#[test]
fn that_cordon_also_becomes_the_operators_while_a_drain_waits() {
    let machine = after_a_failed_rollback();
    machine.world().pods.push(pod("web"));
    machine.world().faults.protected_pods.insert("web".into());
    ask_for_upgrade(&machine);
    machine.daemon_beside(async |process| {
        for cordoned in [false, true] {
            tokio::time::sleep(2 * MINUTE).await;
            process.world().set_cordoned(cordoned);
        }
        process.world().faults.protected_pods.clear();
    });
    machine.daemon();
    assert_eq!(machine.world().running_kubelet(), Some(NEW));
    assert!(machine.world().is_cordoned());
}

#[test]
fn a_repair_that_has_begun_outlasts_downloads_that_time_out() {
    let machine = Machine::joined();
    machine.world().faults.download_seconds = 3600;
    machine.world().resources.remove(&Id::packages());
    machine.world().faults.hanging.insert(Id::packages());
    let request = format!(r#"{{"version": "{NEW}", "timeoutSeconds": 40}}"#);
    machine.ask(&request);
    let began = machine.world().now;
    machine.daemon();
    assert!(machine.answer().message.contains("timed out"));
    // The repair during the downloads and the one after them have each had their two minutes.
    assert!(machine.world().now >= began + 4 * MINUTE);
}
