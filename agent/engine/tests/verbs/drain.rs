use model::workload::Workload;
use nodegraft_engine::ops::upgrade;

use crate::fake::*;

fn with_a_protected_pod() -> Machine {
    let machine = Machine::joined();
    machine.world().pods = vec![pod("database"), pod("web")];
    machine.world().faults.protected_pods.insert("web".into());
    machine
}

#[test]
fn it_does_not_begin_while_a_budget_allows_no_eviction() {
    let machine = with_a_protected_pod();
    let failure = machine.upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert!(failure.cause.contains("could not begin in 20m: the pod default/web"), "{failure}");
    assert_eq!(machine.world().take_effects(), ["download"]);
    machine.assert_in_service(OLD);
}

#[test]
fn it_waits_uncordoned_and_goes_on_once_the_budget_allows() {
    let machine = with_a_protected_pod();
    let options = upgrade_to(NEW, None);
    let (upgraded, ()) = machine.run(async |process| {
        let loosen = async {
            tokio::time::sleep(10 * MINUTE).await;
            assert_eq!(process.world().take_effects(), ["download"]);
            process.world().faults.protected_pods.clear();
        };
        tokio::join!(upgrade::upgrade(process, &options), loosen)
    });
    upgraded.unwrap();
    assert_eq!(machine.world().pods, []);
}

#[test]
fn a_drain_that_cannot_finish_lifts_its_cordon() {
    let machine = Machine::joined();
    machine.world().pods = vec![Workload { terminating: true, ..pod("stuck") }];
    let failure = machine.upgrade(&upgrade_to(NEW, None)).err().unwrap();
    assert!(failure.cause.contains("default/stuck has not ended"), "{failure}");
    assert_eq!(machine.world().take_effects(), ["download", "cordon", "uncordon"]);
}

#[test]
fn local_data_and_unmanaged_pods_go_only_when_that_kind_is_allowed() {
    let machine = Machine::joined();
    machine.world().pods = vec![
        Workload { has_local_data: true, ..pod("cache") },
        Workload { controller: None, ..pod("bare") },
    ];
    let mut options = upgrade_to(NEW, None);
    options.may_delete.empty_dir_data = true;
    assert!(machine.upgrade(&options).err().unwrap().cause.contains("default/bare"));
    options.may_delete.empty_dir_data = false;
    options.may_delete.unmanaged_pods = true;
    assert!(machine.upgrade(&options).err().unwrap().cause.contains("default/cache"));
    assert_eq!(machine.world().take_effects(), [""; 0]);

    options.may_delete.empty_dir_data = true;
    machine.upgrade(&options).unwrap();
    assert_eq!(machine.world().pods, []);
}
