use model::health::State;
use model::rollout::RolloutPhase;
use nodegraft_engine::ops::upgrade;

use crate::crashes::at_every_step;
use crate::fake::*;

fn with_pod() -> Machine {
    let machine = Machine::joined();
    machine.world().pods.push(pod("web"));
    machine
}

#[test]
fn it_drains_and_reboots_and_the_daemon_uncordons_only_after_the_boot() {
    let machine = with_pod();
    assert!(machine.upgrade(&reboot()).unwrap().reboots);
    assert_eq!(machine.take_changes(), ["cordon", "evict web", "reboot"]);
    machine.daemon();
    assert!(machine.world().is_cordoned());
    machine.take_changes();

    machine.power_cycle();
    machine.daemon();
    assert_eq!(machine.take_changes(), ["uncordon"]);
    assert_eq!(machine.world().events[0].reason, "Rebooted");
    machine.assert_in_service(OLD);
}

#[test]
fn a_node_that_does_not_work_afterwards_stays_cordoned() {
    let machine = with_pod();
    machine.upgrade(&reboot()).unwrap();
    machine.power_cycle();
    machine.world().faults.pods_do_not_work = true;
    assert_eq!(problems(&machine.daemon()), ["the node is not healthy after its reboot"]);
    machine.daemon();
    assert!(machine.world().is_cordoned());
    assert_eq!(machine.status().state, State::Joined);
}

#[test]
fn one_that_systemd_refuses_uncordons() {
    let machine = with_pod();
    machine.world().faults.reboot_is_inhibited = true;
    assert_eq!(machine.upgrade(&reboot()).err().unwrap().what, "the reboot has failed");
    machine.assert_in_service(OLD);
}

#[test]
fn an_interrupted_command_leads_to_no_reboot_unless_its_drain_was_done() {
    let options = reboot();
    let command = async |process: &Process| upgrade::upgrade(process, &options).await;
    at_every_step(&with_pod(), command, |machine| {
        machine.daemon();
        if machine.world().is_shutting_down {
            assert_eq!(machine.world().pods, []);
            machine.power_cycle();
            machine.daemon();
        }
        machine.assert_in_service(OLD);
        assert_eq!(machine.ledger().failed_upgrade, None);
    });
    let machine = with_pod();
    machine.kill_at("cordon", command);
    machine.upgrade(&upgrade_to(OLD, None)).unwrap();
    assert_eq!(machine.take_changes(), ["cordon", "uncordon"]);
}

#[test]
fn a_workstation_can_ask_for_one_only_if_it_is_needed() {
    let machine = with_pod();
    let if_needed = r#"{"reboot": "IfNeeded"}"#;
    machine.ask(if_needed);
    machine.daemon();
    assert_eq!(machine.answer().phase, RolloutPhase::Unchanged);

    machine.world().needs_reboot = true;
    machine.ask(if_needed);
    machine.daemon();
    assert_eq!(machine.progress().phase, RolloutPhase::Rebooting);
    machine.power_cycle();
    machine.daemon();
    assert_eq!(machine.answer().phase, RolloutPhase::Rebooted);
    assert_eq!(machine.take_changes(), ["cordon", "evict web", "reboot", "uncordon"]);
}

#[test]
fn a_shutdown_that_logind_puts_off_is_not_ordered_again() {
    let machine = with_pod();
    machine.upgrade(&reboot()).unwrap();
    machine.world().faults.reboot_is_inhibited = true;
    machine.daemon();
    assert_eq!(machine.take_changes(), ["cordon", "evict web", "reboot"]);
}

#[test]
fn the_drain_waits_for_the_package_manager_under_the_timeout() {
    let machine = with_pod();
    machine.world().faults.package_manager_seconds = 3600;
    assert!(machine.upgrade(&reboot()).err().unwrap().what.contains("timed out"));
    assert_eq!(machine.take_changes(), [""; 0]);
}

#[test]
fn the_node_is_uncordoned_only_once_its_services_work_again() {
    for comes_up in [true, false] {
        let machine = with_pod();
        machine.upgrade(&reboot()).unwrap();
        machine.power_cycle();
        machine.world().faults.kube_proxy_is_starting = true;
        machine.daemon_beside(async |process| {
            tokio::time::sleep(MINUTE / 2).await;
            assert!(process.world().is_cordoned());
            process.world().faults.kube_proxy_is_starting = !comes_up;
        });
        assert_eq!(machine.world().is_cordoned(), !comes_up);
    }
}

#[test]
fn a_slow_machine_has_longer_for_kube_proxys_rules_after_its_boot() {
    for comes_up in [true, false] {
        let machine = with_pod();
        machine.upgrade(&reboot()).unwrap();
        machine.power_cycle();
        machine.world().faults.kube_proxy_has_no_rules = true;
        machine.daemon_beside(async |process| {
            tokio::time::sleep(MINUTE * 3 / 4).await;
            process.world().faults.kube_proxy_has_no_rules = !comes_up;
        });
        assert_eq!(machine.world().is_cordoned(), !comes_up);
    }
}
