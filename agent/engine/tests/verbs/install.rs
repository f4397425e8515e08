use model::config::Artifacts;
use model::health::State;
use model::resource::Id;
use model::{VersionRequest, paths};
use nodegraft_engine::discover::SoftwareRequest;
use nodegraft_engine::ops::install::{self, InstallOptions};

use crate::fake::{Machine, OLD};

fn install(machine: &Machine, packages: bool) -> usize {
    let software = SoftwareRequest {
        version: VersionRequest::Exact(OLD),
        containerd: None,
        artifacts: &Artifacts::Published,
        region: "us-west-2",
    };
    let options = InstallOptions { software, packages };
    machine.run(async |process| install::install(process, &options).await).unwrap().changes
}

#[test]
fn it_brings_the_software_once_and_starts_nothing() {
    let machine = Machine::new();
    assert!(install(&machine, true) > 0);
    assert!(machine.has_file(paths::KUBELET));
    assert!(machine.world().take_effects().iter().all(|effect| effect.starts_with("write")));
    assert_eq!(machine.status().state, State::Installed);
    assert_eq!(install(&machine, true), 0);

    machine.init("").unwrap();
    assert!(!machine.world().effects.contains(&format!("write file {}", paths::KUBELET)));
}

#[test]
fn it_can_go_without_the_package_manager() {
    let machine = Machine::new();
    install(&machine, false);
    assert!(machine.has_file(paths::KUBELET));
    assert!(!machine.world().has(&Id::packages()));
    assert_eq!(install(&machine, true), 1);
}
