//! What a workstation's command asks for through the Node.

use std::time::Duration;

use model::rollout::{PROGRESS, REQUEST, RolloutPhase};
use nodegraft_engine::ops::Platform;
use nodegraft_engine::ops::repair::{self, Caller};
use serde_json::json;
use tokio::time::sleep;

use crate::crashes::at_every_step;
use crate::fake::*;

fn request(more: serde_json::Value) -> String {
    let mut request = json!({"id": "a1", "version": NEW.to_string()});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request.to_string()
}

fn asked() -> Machine {
    let machine = Machine::joined();
    machine.world().pods.push(pod("web"));
    machine.ask(&request(json!({})));
    machine
}

async fn daemon(process: &Process) {
    let caller = Caller::Daemon(Some(Box::new(Ok(process.world().node.clone()))));
    repair::run(process, &caller).await;
}

#[test]
fn the_answer_has_the_requests_id_and_a_second_request_changes_nothing() {
    let machine = asked();
    machine.daemon();
    assert_eq!(machine.answer().phase, RolloutPhase::Upgraded);
    assert_eq!(machine.answer().id.as_deref(), Some("a1"));
    machine.assert_in_service(NEW);

    machine.ask(&NEW.to_string());
    machine.daemon();
    assert_eq!(machine.answer().phase, RolloutPhase::Unchanged);
    assert_eq!(machine.answer().id, None);
}

#[test]
fn a_node_that_is_paused_or_managed_locally_refuses() {
    let paused = asked();
    paused.run(async |process| process.state().pause(process.now(), MINUTE).await).unwrap();
    let local = asked();
    local.edit_config("  management: local\n");
    for (machine, cause) in [(paused, "its repair is paused"), (local, "management is local")] {
        machine.daemon();
        assert_eq!(machine.answer().phase, RolloutPhase::Failed);
        assert!(machine.answer().message.contains(cause));
        machine.assert_in_service(OLD);
    }
}

#[test]
fn a_request_that_has_waited_for_an_offline_node_has_expired() {
    let machine = Machine::joined();
    let expires = machine.world().now + 25 * MINUTE;
    machine.ask(&request(json!({"expires": expires})));
    machine.wait(26 * MINUTE);
    machine.daemon();
    assert!(machine.answer().message.contains("it expired at"));
    assert_eq!(machine.take_changes(), [""; 0]);
}

#[test]
fn it_is_called_off_in_its_downloads_before_its_drain_and_during_it() {
    type Arrange = fn(&mut World);
    let cases: [(Arrange, &[&str]); 3] = [
        (|world| world.faults.download_seconds = 600, &[]),
        (|world| world.faults.protected_pods = ["web".into()].into(), &["download"]),
        (|world| world.pods[0].terminating = true, &["download", "cordon", "uncordon"]),
    ];
    for (arrange, changes) in cases {
        let machine = asked();
        arrange(&mut machine.world());
        let began = machine.world().now;
        machine.daemon_beside(async |process| {
            sleep(5 * MINUTE).await;
            process.world().annotations().remove(REQUEST);
        });
        assert!(machine.world().now < began + 5 * MINUTE + Duration::from_secs(10));
        assert_eq!(machine.answer().phase, RolloutPhase::Cancelled);
        assert_eq!(machine.take_changes(), changes);
        assert_eq!(machine.ledger().failed_upgrade, None);
        machine.assert_in_service(OLD);
    }
}

#[test]
fn the_request_that_has_replaced_it_stays() {
    let machine = asked();
    machine.world().faults.protected_pods.insert("web".into());
    let next = request(json!({"id": "b2"}));
    machine.daemon_beside(async |process| {
        sleep(MINUTE).await;
        process.world().annotations().insert(REQUEST.into(), next.clone());
    });
    assert_eq!(machine.progress().phase, RolloutPhase::Cancelled);
    assert_eq!(machine.world().annotations()[REQUEST], next);
}

#[test]
fn its_timeout_does_not_start_anew_when_the_daemon_does() {
    let machine = asked();
    machine.kill_at("cordon", daemon);
    machine.wait(30 * MINUTE);
    machine.world().pods[0].terminating = true;
    let restarted = machine.world().now;
    machine.daemon();
    assert!(machine.world().now < restarted + MINUTE);
    assert_eq!(machine.answer().phase, RolloutPhase::Failed);
    machine.assert_in_service(OLD);
}

#[test]
fn nor_does_a_drain_that_has_nothing_left_to_do_switch_after_the_timeout() {
    let machine = asked();
    machine.kill_at("evict web", daemon);
    machine.wait(30 * MINUTE);
    machine.daemon();
    assert_eq!(machine.answer().phase, RolloutPhase::Failed);
    machine.assert_in_service(OLD);
}

#[test]
fn whenever_it_is_withdrawn_the_last_phase_says_what_the_node_runs() {
    at_every_step(&asked(), daemon, |machine| {
        machine.world().annotations().remove(REQUEST);
        let has_shown_a_phase = machine.world().annotations().contains_key(PROGRESS);
        machine.daemon();
        let upgraded = has_shown_a_phase && machine.answer().phase == RolloutPhase::Upgraded;
        machine.assert_in_service(if upgraded { NEW } else { OLD });
        if has_shown_a_phase && !upgraded {
            assert_eq!(machine.answer().phase, RolloutPhase::Cancelled);
        }
    });
}
