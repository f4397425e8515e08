//! What a change of configuration, or a pass that was cut short, leads to.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::components::{Inputs, desire};
use nodegraft_model::facts::{Cgroup, Containerd, Facts, Space};
use nodegraft_model::ledger::{Goal, Ledger};
use nodegraft_model::os::Arch;
use nodegraft_model::resource::{Id, Kind};
use nodegraft_model::runtime::{self, Offers, Source};
use nodegraft_model::{Minor, Version, checks};
use support::{World, debian, inputs, text_of};

const SAVED: &str = "update file /etc/nodegraft/config.yaml";
const MAX_PODS: &str = "  kubelet: {config: {maxPods: 20}}\n";

fn joined(extra: &str) -> World {
    let mut world = World::default();
    world.converge(&inputs(debian(), extra));
    world
}

fn restarts(plan: &[String]) -> Vec<&str> {
    plan.iter().filter_map(|line| line.strip_prefix("restart unit ")).collect()
}

#[test]
fn a_change_restarts_only_what_reads_it() {
    for (extra, expected) in [
        (MAX_PODS, vec!["kubelet.service"]),
        ("  kubelet: {flags: [--v=4]}\n", vec!["kubelet.service"]),
        ("  containerd: {config: 'oom_score = 1'}\n", vec!["containerd.service"]),
        ("  node: {labels: {a: b}, taints: ['a:NoSchedule']}\n", vec![]),
        ("  kubelet: {flags: [--node-labels=a=b]}\n", vec![]),
    ] {
        let plan = joined("").converge(&inputs(debian(), extra));
        assert!(plan.contains(&SAVED.to_owned()));
        assert_eq!(restarts(&plan), expected, "{extra}");
    }
}

#[test]
fn a_setting_that_is_taken_out_is_removed_before_the_restart() {
    let plan = joined(MAX_PODS).plan(&inputs(debian(), ""));
    let drop_in = Id::file("/etc/kubernetes/kubelet/config.json.d/00-nodeadm.conf");
    assert!(plan.iter().any(|change| change.id == drop_in && change.resource.is_none()));
    assert!(plan.last().unwrap().after.contains(&drop_in));
}

#[test]
fn nothing_pending_or_out_of_scope_is_removed() {
    let world = joined("  node: {zone: a}\n");
    let all = inputs(debian(), "  node: {zone: a}\n");
    let pending =
        Inputs { profile: None, cluster: None, release: None, runtime: None, ..all.clone() };
    assert!(desire(&pending).unwrap().pending.len() > 5);
    assert_eq!(world.plan(&pending), []);
    assert_eq!(world.plan(&Inputs { goal: Goal::Installed, config: None, ..all }), []);
}

#[test]
fn a_restart_stays_owed_when_the_pass_stops_before_it() {
    let mut world = joined("");
    let changed = inputs(debian(), MAX_PODS);
    world
        .plan(&changed)
        .iter()
        .filter(|change| change.id.kind != Kind::Unit)
        .for_each(|change| world.apply(change));
    assert_eq!(world.converge(&changed), ["restart unit kubelet.service"]);
    assert_eq!(world.plan(&changed), []);
}

#[test]
fn install_touches_no_unit_and_no_identity() {
    let plan = World::default().plan(&Inputs {
        goal: Goal::Installed,
        config: None,
        ..inputs(debian(), "")
    });
    assert!(plan.iter().any(|change| change.id == Id::file("/usr/bin/kubelet")));
    for change in plan {
        assert!(matches!(change.id.kind, Kind::File | Kind::Archive | Kind::Packages), "{change}");
        assert!(!change.id.name.starts_with("/var/lib"), "{change}");
    }
}

#[test]
fn the_ledger_reads_back_as_it_was_written() {
    let Inputs { release, runtime, cluster, .. } = inputs(debian(), "");
    let ledger = Ledger { release, runtime, cluster, ..joined("  node: {zone: a}\n").ledger };
    assert_eq!(
        serde_json::from_str::<Ledger>(&serde_json::to_string(&ledger).unwrap()).unwrap(),
        ledger
    );
}

fn with_containerd(version: Version) -> Facts {
    Facts {
        containerd: Some(Containerd {
            version,
            has_runc: true,
            has_unit: true,
            limits_open_files: true,
        }),
        ..debian()
    }
}

#[test]
fn the_default_containerd_is_the_first_good_one() {
    let (old, good) = (Version(1, 7, 24), Version(1, 7, 28));
    for (facts, offer, expected) in [
        (with_containerd(good), Some(good), Source::None),
        (with_containerd(old), Some(good), Source::Upstream),
        (debian(), Some(good), Source::Distro),
        (debian(), Some(old), Source::Upstream),
        (debian(), None, Source::Upstream),
    ] {
        let offers = Offers { distro: offer, ..Offers::default() };
        assert_eq!(runtime::choose(None, &facts, Minor(1, 34), &offers).source(), expected);
    }
    assert!(runtime::suits(old, Minor(1, 33)) && !runtime::suits(Version(2, 0, 9), Minor(1, 35)));
}

#[test]
fn a_containerd_whose_apparmor_profile_keeps_pods_from_ending_is_passed_over() {
    let version = Version(1, 7, 18);
    let offers = Offers { distro: Some(version), ..Offers::default() };
    for facts in [debian(), with_containerd(version)] {
        for minor in 28..=36 {
            let chosen = runtime::choose(None, &facts, Minor(1, minor), &offers);
            assert_eq!(chosen.source(), Source::Upstream);
        }
    }
}

#[test]
fn our_own_containerd_is_never_taken_for_the_hosts() {
    let ledger = Ledger { runtime: inputs(debian(), "").runtime, ..joined("").ledger };
    let pinned = nodegraft_model::ownership::pinned_runtime(
        &ledger,
        Some(Source::Distro),
        &with_containerd(Version(2, 3, 4)),
    );
    assert_eq!(pinned.unwrap().source(), Source::Upstream);
}

#[test]
fn a_source_that_failed_can_be_changed() {
    let runtime = inputs(debian(), "  containerd: {source: docker}\n").runtime;
    let ledger = Ledger { runtime, ..Ledger::default() };
    assert!(
        nodegraft_model::ownership::pinned_runtime(&ledger, Some(Source::Docker), &debian())
            .is_some()
    );
    assert!(nodegraft_model::ownership::pinned_runtime(&ledger, None, &debian()).is_none());
}

#[test]
fn a_version_picks_its_newest_build() {
    let url = |version: &str| {
        support::manifest().release(version.parse().unwrap(), Arch::Arm64).map(|r| r.kubelet.url)
    };
    assert_eq!(url("1.30").unwrap(), "https://assets.test/1.30.3/2026-03-01/arm64/kubelet");
    assert_eq!(url("1.34.2").unwrap(), "https://assets.test/1.34.2/2026-04-01/arm64/kubelet");
    assert!(url("1.3").unwrap_err().cause.ends_with("1.28, 1.30, 1.34, 1.35"));
    assert!(url("1.34.9").unwrap_err().cause.contains("1.34.2"));
}

#[test]
fn kubelet_1_35_needs_cgroup_v2_or_an_explicit_word() {
    let at = |extra| {
        let facts = Facts { cgroup: Cgroup::V1, ..debian() };
        desire(&support::inputs_at(Minor(1, 35), facts, support::config(extra), &Offers::default()))
    };
    assert!(at("").unwrap_err().cause.contains("cgroup v1"));
    assert!(at("  kubelet: {config: {failCgroupV1: false}}\n").is_ok());
}

#[test]
fn kubelet_may_trail_the_cluster_but_not_lead_it() {
    for (cluster, joins) in [(33, false), (34, true), (37, true), (38, false)] {
        let mut inputs = inputs(debian(), "");
        inputs.cluster.as_mut().unwrap().version = Minor(1, cluster);
        assert_eq!(desire(&inputs).is_ok(), joins, "1.{cluster}");
    }
}

#[test]
fn the_node_address_comes_from_the_remote_node_networks() {
    let environment = |addresses: &[&str], extra| {
        let addresses: Vec<_> = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let facts = Facts { default_address: Some(addresses[0]), addresses, ..debian() };
        desire(&inputs(facts, extra))
            .map(|desired| text_of(&desired, "/etc/eks/kubelet/environment").to_owned())
    };
    assert!(!environment(&["10.80.0.5", "10.80.1.5"], "").unwrap().contains("--node-ip"));
    assert!(environment(&["192.0.2.1", "10.80.1.5"], "").unwrap().contains("--node-ip=10.80.1.5"));
    assert!(environment(&["192.0.2.1"], "").unwrap_err().cause.contains("only 192.0.2.1"));
    let several = ["192.0.2.1", "10.80.1.5", "10.80.2.5"];
    assert!(environment(&several, "").unwrap_err().cause.contains("several"));
    assert!(environment(&several, "  kubelet: {flags: [--node-ip=10.80.2.5]}\n").is_ok());
    assert!(environment(&several, "  kubelet: {flags: [--node-ip=192.0.2.1]}\n").is_err());
}

#[test]
fn places_on_one_file_system_share_its_room() {
    let space = |device: fn(usize) -> u64| -> Vec<Space> {
        let places = checks::SPACE_NEEDED.iter().enumerate();
        places
            .map(|(n, (path, _))| Space {
                path: (*path).into(),
                device: device(n),
                free_bytes: 300 << 20,
            })
            .collect()
    };
    assert!(checks::disk_space(&space(|n| n as u64)).is_ok());
    assert!(checks::disk_space(&space(|_| 1)).unwrap_err().cause.contains("300 MiB free"));
}

#[test]
fn under_a_new_kernels_apparmor_only_a_mended_containerd_is_kept() {
    let source = |version, kernel: &str, apparmor| {
        let facts = Facts { kernel: kernel.into(), apparmor, ..with_containerd(version) };
        runtime::choose(None, &facts, Minor(1, 34), &Offers::default()).source()
    };
    for (broken, mended) in [
        (Version(1, 7, 30), Version(1, 7, 31)),
        (Version(2, 1, 6), Version(2, 1, 7)),
        (Version(2, 2, 1), Version(2, 2, 2)),
    ] {
        assert_eq!(source(broken, "6.17.0-5-generic", true), Source::Upstream);
        assert_eq!(source(mended, "6.17.0-5-generic", true), Source::None);
        assert_eq!(source(broken, "6.14.0-5-generic", true), Source::None);
        assert_eq!(source(broken, "6.17.0-5-generic", false), Source::None);
    }
}

#[test]
fn pods_get_enough_open_files_and_a_units_own_limit_stays() {
    const DROP_IN: &str =
        "create file /etc/systemd/system/containerd.service.d/10-nodegraft-limits.conf";
    let adds =
        |facts, extra| World::default().converge(&inputs(facts, extra)).contains(&DROP_IN.into());
    let mut without_limit = with_containerd(Version(2, 2, 2));
    without_limit.containerd.as_mut().unwrap().limits_open_files = false;
    assert!(adds(without_limit, ""));
    assert!(adds(debian(), "  containerd: {source: docker}\n"));
    assert!(!adds(with_containerd(Version(1, 7, 28)), ""));
    assert!(!adds(debian(), "  containerd: {source: upstream}\n"));
}

#[test]
fn reserved_cpus_take_the_place_of_our_reserved_cgroups() {
    let has_cgroups = |extra| {
        let desired = desire(&inputs(debian(), extra)).unwrap();
        text_of(&desired, "/etc/kubernetes/kubelet/config.json").contains("ReservedCgroup")
    };
    assert!(has_cgroups(""));
    assert!(!has_cgroups("  kubelet: {config: {reservedSystemCPUs: '0'}}\n"));
    assert!(!has_cgroups("  kubelet: {flags: ['--reserved-cpus=0-1']}\n"));
}
