use model::paths;
use model::resource::Id;

use crate::fake::*;

#[test]
fn edits_are_applied_however_many_follow_each_other() {
    let machine = Machine::joined();
    for count in 50..60 {
        machine.edit_config(&max_pods(count));
        assert!(machine.daemon().healthy);
        assert!(machine.kubelet_config().contains(&format!("\"maxPods\": {count}")));
        machine.assert_in_service(OLD);
    }
}

#[test]
fn while_an_edit_is_invalid_the_last_good_settings_are_repaired() {
    let machine = Machine::joined_with(&max_pods(50));
    let before = machine.kubelet_config();
    machine.edit_config("  kubelet: [");
    machine.delete(KUBELET_DROP_IN);
    assert_eq!(problems(&machine.daemon()), [format!("{} is invalid", paths::CONFIG)]);
    assert!(machine.has_file(KUBELET_DROP_IN));
    assert_eq!(machine.kubelet_config(), before);
    assert!(machine.config_file().ends_with('['));
}

#[test]
fn a_deleted_configuration_is_written_again() {
    let machine = Machine::joined_with(&max_pods(50));
    let before = machine.config_file();
    std::fs::remove_file(machine.state.path(paths::CONFIG)).unwrap();
    assert!(machine.daemon().healthy);
    assert_eq!(machine.config_file(), before);
}

#[test]
fn an_edit_that_kubelet_exits_with_is_taken_back_once() {
    let machine = Machine::joined();
    machine.edit_config(&fatal_setting());
    assert_eq!(problems(&machine.daemon()), ["an edit of the settings was taken back"]);
    assert_eq!(machine.world().running_kubelet(), Some(OLD));
    machine.world().take_effects();

    assert_eq!(problems(&machine.daemon()), ["an edit of the settings was taken back"]);
    assert_eq!(machine.world().take_effects(), [""; 0]);
    machine.edit_config(&max_pods(50));
    assert!(machine.daemon().healthy);
}

#[test]
fn an_edit_that_needs_a_drain_is_left_to_init() {
    let machine = Machine::joined();
    let edit = "  kubelet: {config: {cpuManagerPolicy: static}}\n";
    machine.edit_config(edit);
    assert_eq!(problems(&machine.daemon()), ["an edit of the settings needs a drain"]);
    assert_eq!(machine.world().take_effects(), [""; 0]);
    machine.init(edit).unwrap();
    assert!(machine.daemon().healthy);
}

#[test]
fn an_edit_does_not_take_away_a_label_that_a_pod_requires() {
    let machine = Machine::joined_with("  node: {labels: {disk: ssd}}\n");
    let mut database = pod("database");
    database.node_selector.insert("disk".into(), "ssd".into());
    machine.world().pods.push(database);
    machine.edit_config("");
    assert_eq!(problems(&machine.daemon()), ["a pod requires a label"]);
    assert_eq!(machine.init(""), Err(problem("a pod requires a label")));
    assert_eq!(machine.world().take_effects(), [""; 0]);
}

#[test]
fn an_edit_that_needs_aws_waits_for_it_and_other_repairs_go_on() {
    let machine = Machine::joined();
    machine.edit_config("  proxy: {https: 'http://proxy.test:3128'}\n");
    machine.world().faults.aws_is_down = true;
    machine.delete(KUBECTL);
    assert_eq!(
        problems(&machine.daemon()),
        [format!("cannot apply the edit of {}", paths::CONFIG)]
    );
    assert_eq!(machine.world().take_effects(), [format!("write file {KUBECTL}")]);

    machine.world().faults.aws_is_down = false;
    assert!(machine.daemon().healthy);
    assert!(machine.state.config_in_force().unwrap().proxy.is_some());
}

#[test]
fn an_edit_that_could_not_be_tried_does_not_become_the_last_good_one() {
    let faults: [fn(&Machine); 2] = [
        |machine| {
            machine.delete(paths::KUBELET_CONFIG);
            machine.world().faults.unwritable.insert(Id::file(paths::KUBELET_CONFIG));
        },
        |machine| {
            machine.world().resources.remove(&Id::unit(paths::KUBELET_UNIT));
            machine.world().faults.broken_kubelets.insert(OLD);
        },
    ];
    for arrange in faults {
        let machine = Machine::joined();
        arrange(&machine);
        machine.edit_config(&fatal_setting());
        assert!(
            problems(&machine.daemon()).contains(&"an edit of the settings is not in force yet")
        );
        assert!(!machine.kubelet_config().contains(FATAL_SETTING));

        machine.world().faults = Faults::default();
        assert_eq!(problems(&machine.daemon()), ["an edit of the settings was taken back"]);
        assert_eq!(machine.world().running_kubelet(), Some(OLD));
    }
}

#[test]
fn such_an_edit_is_tried_again_with_a_backoff() {
    let machine = Machine::joined();
    machine.delete(paths::KUBELET_CONFIG);
    machine.world().faults.unwritable.insert(Id::file(paths::KUBELET_CONFIG));
    machine.edit_config(&max_pods(77));
    for _ in 0..3 {
        machine.daemon();
        assert_ne!(machine.world().take_effects(), [""; 0]);
    }
    assert!(!machine.daemon().healthy);
    assert_eq!(machine.world().take_effects(), [""; 0]);

    machine.world().faults = Faults::default();
    machine.wait(MINUTE);
    assert!(machine.daemon().healthy);
    assert!(machine.kubelet_config().contains("77"));
}
