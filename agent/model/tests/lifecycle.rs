//! The order of a first join and of an uninstall, and the edits that wait for a drain.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::components::Inputs;
use nodegraft_model::facts::Facts;
use nodegraft_model::ledger::{Entry, Goal, Prior};
use nodegraft_model::resource::{Id, Kind};
use nodegraft_model::{Digest, Version, checks, components, paths, removal, repair};
use support::{World, config, debian, inputs};

fn joined() -> World {
    let mut world = World::default();
    world.converge(&inputs(debian(), ""));
    world
}

#[test]
fn a_first_join_begins_with_what_lets_a_boot_finish_it() {
    let plan = World::default().plan(&Inputs { first_join: true, ..inputs(debian(), "") });
    let mut first: Vec<_> = plan[..4].iter().map(|change| change.id.to_string()).collect();
    first.sort();
    assert_eq!(
        first,
        [
            "autostart nodegraft.service",
            "file /etc/nodegraft/config.yaml",
            "file /etc/systemd/system/nodegraft.service",
            "file /usr/bin/nodegraft"
        ]
    );
    assert!(
        plan[4..]
            .iter()
            .all(|later| plan[..4].iter().all(|change| later.after.contains(&change.id)))
    );
}

#[test]
fn a_package_may_come_between_install_and_the_first_join() {
    let mut world = World::default();
    world.converge(&Inputs { goal: Goal::Installed, config: None, ..inputs(debian(), "") });
    let packaged = Facts { packaged: true, ..debian() };
    let plan = world.plan(&Inputs { first_join: true, ..inputs(packaged, "") });
    assert!(plan.iter().any(|change| change.id == Id::file(paths::unit_file(paths::AGENT_UNIT))));
    for (at, change) in plan.iter().enumerate() {
        let is_earlier = |id: &Id| plan[..at].iter().any(|earlier| earlier.id == *id);
        assert!(change.after.iter().all(is_earlier), "{change} waits for a later change");
    }
}

#[test]
fn an_uninstall_stops_units_before_their_files_go_and_itself_last() {
    let plan = removal::plan(&joined().ledger, false);
    let at = |id: Id| plan.iter().position(|change| change.id == id).unwrap();
    assert!(at(Id::unit("kubelet.service")) < at(Id::file("/usr/bin/kubelet")));
    assert!(at(Id::unit("containerd.service")) < at(Id::new(Kind::Archive, "containerd")));
    assert!(
        plan.iter()
            .skip_while(|change| !removal::is_last(&change.id))
            .all(|change| removal::is_last(&change.id))
    );
    assert!(removal::is_last(&plan.last().unwrap().id));
}

#[test]
fn an_uninstall_spares_what_was_there_and_a_runtime_in_use() {
    let mut ledger = joined().ledger;
    let kubectl = Id::file("/usr/local/bin/kubectl");
    let touches = |ledger: &_, keep, id: &Id| {
        removal::plan(ledger, keep).iter().any(|change| change.id == *id)
    };
    let containerd = Id::unit("containerd.service");
    assert!(touches(&ledger, false, &kubectl) && touches(&ledger, false, &containerd));
    ledger.entries.get_mut(&kubectl).unwrap().prior = Prior::Same;
    assert!(!touches(&ledger, false, &kubectl) && !touches(&ledger, true, &containerd));
}

#[test]
fn only_an_edit_that_pods_would_not_survive_needs_a_drain() {
    for (edit, is_safe) in [
        ("  kubelet: {config: {maxPods: 20}}\n", true),
        ("  kubelet: {config: {cgroupDriver: systemd}}\n", true),
        ("  kubelet: {config: {cgroupDriver: cgroupfs}}\n", false),
        ("  kubelet: {flags: [--root-dir=/srv/kubelet]}\n", false),
        ("  containerd: {config: 'root = \"/srv/containerd\"'}\n", false),
    ] {
        let verdict = repair::check_edit((&config(""), &[]), (&config(edit), &[]));
        assert_eq!(verdict.is_ok(), is_safe, "{edit}");
    }
}

#[test]
fn a_package_takes_over_the_units_and_keeps_its_program() {
    let mut world = joined();
    let mut packaged = inputs(debian(), "");
    packaged.facts.packaged = true;
    assert_eq!(
        world.converge(&packaged),
        [
            "remove file /etc/systemd/system/nodegraft-iptables.service",
            "remove file /etc/systemd/system/nodegraft.service",
            "update packaged-program /usr/bin/nodegraft",
            "restart unit nodegraft.service"
        ]
    );
    assert_eq!(world.plan(&packaged), []);
}

#[test]
fn another_build_restarts_the_services_that_run_it_and_the_same_build_does_not() {
    let mut world = joined();
    let agent = Id::file(paths::AGENT);
    let overlay = Id::unit(paths::OVERLAY_UNIT);
    world.ledger.entries.get_mut(&agent).unwrap().digest = Some(debian().agent);
    let outdated = |world: &World, agent: Digest| {
        let desired = components::desire(&inputs(Facts { agent, ..debian() }, "")).unwrap();
        let binary =
            desired.resources.iter().find(|resource| resource.id() == Id::file(paths::AGENT));
        binary.unwrap().outdates(&world.ledger)
    };
    assert_eq!(outdated(&world, Digest::of("another")), [paths::AGENT_UNIT]);
    world.ledger.claim(overlay, Entry::new("overlay", Prior::Absent));
    assert_eq!(outdated(&world, Digest::of("another")), [paths::AGENT_UNIT, paths::OVERLAY_UNIT]);
    assert!(outdated(&world, debian().agent).is_empty());
}

#[test]
fn an_older_nodegraft_neither_replaces_a_newer_one_nor_serves_under_it() {
    let (old, patched, new) =
        (Some(Version(0, 1, 0)), Some(Version(0, 1, 1)), Some(Version(0, 2, 0)));
    assert!(checks::is_no_downgrade(patched, old).is_err());
    assert!(
        checks::is_no_downgrade(old, old).is_ok() && checks::is_no_downgrade(None, old).is_ok()
    );
    assert!(checks::package_is_not_older(patched, new).is_err());
    assert!(checks::package_is_not_older(old, patched).is_ok());
}
