//! What a first join refuses beforehand.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::facts::{Cgroup, Facts};
use nodegraft_model::os::{Arch, Os};
use nodegraft_model::preflight::{self, FileSystem, PortHolder, Survey};
use nodegraft_model::{Problem, Version, checks, components};
use support::{OVERLAY, config, debian, facts, inputs};

/// Of a machine on which nothing is in the way.
fn survey() -> Survey {
    let mut survey = Survey::default();
    survey.kernel.controllers = ["cpu", "cpuset", "io", "memory", "pids"].map(String::from).into();
    survey
}

fn refusals(survey: &Survey, facts: &Facts, extra: &str) -> Vec<String> {
    preflight::refusals(survey, facts, &config(extra)).iter().map(Problem::one_line).collect()
}

#[track_caller]
fn assert_one(refusals: &[String], words: &[&str]) {
    assert_eq!(refusals.len(), 1, "{refusals:#?}");
    for word in words {
        assert!(refusals[0].contains(word), "{word}: {}", refusals[0]);
    }
}

/// With every directory at or below `point` on this file system, and the others on ext4.
fn mounted(point: &str, file_system: FileSystem, facts: &Facts, extra: &str) -> Vec<String> {
    mounted_after(false, point, file_system, facts, extra)
}

fn mounted_after(
    install: bool,
    point: &str,
    file_system: FileSystem,
    facts: &Facts,
    extra: &str,
) -> Vec<String> {
    let mut survey = survey();
    for directory in preflight::directories(facts, &config(extra), install) {
        let found = if directory.path.starts_with(point) {
            FileSystem { mount_point: point.into(), ..file_system.clone() }
        } else {
            of_kind("ext4")
        };
        survey.file_systems.push((directory, found));
    }
    refusals(&survey, facts, extra)
}

fn of_kind(kind: &str) -> FileSystem {
    FileSystem { kind: kind.into(), ..FileSystem::default() }
}

#[test]
fn each_cgroup_version_needs_its_own_controllers() {
    assert_eq!(refusals(&survey(), &debian(), ""), [""; 0]);
    let on_v1 = refusals(&survey(), &Facts { cgroup: Cgroup::V1, ..debian() }, "");
    assert_one(&on_v1, &["missing: cpuacct, devices, freezer."]);
    assert!(!on_v1[0].contains("Raspberry"));

    let mut raspberry_pi = survey();
    raspberry_pi.kernel.controllers.remove("memory");
    assert_one(
        &refusals(&raspberry_pi, &debian(), ""),
        &["missing: memory", "cgroup_enable=memory"],
    );
}

#[test]
fn every_fault_is_given_and_not_only_the_first() {
    let facts = Facts { memory_bytes: 300 << 20, ..debian() };
    let mut survey = survey();
    survey.kernel.forbidden_namespaces = vec!["net"];
    survey.kernel.lacks_seccomp = true;
    survey.missing_commands = vec!["mount"];
    survey.missing_files = preflight::files(&facts, &config(OVERLAY));
    let all = refusals(&survey, &facts, OVERLAY);
    let expected = [
        "without seccomp",
        "user.max_net_namespaces",
        "300 MiB",
        "`mount`",
        "/dev/kmsg",
        "/dev/net/tun",
        "/etc/resolv.conf",
    ];
    assert_eq!(all.len(), expected.len(), "{all:#?}");
    for (refusal, word) in all.iter().zip(expected) {
        assert!(refusal.contains(word), "{word}: {refusal}");
    }
}

#[test]
fn a_module_that_a_hardening_guide_has_blocked_is_named_with_its_file() {
    let with = |line: &str| {
        let mut survey = survey();
        survey.modules.not_loaded = vec!["br_netfilter"];
        survey.modules.on_disk = Some("kernel/net/bridge/br_netfilter.ko.xz: kernel/a.ko\n".into());
        survey.modules.modprobe_files = vec![("/etc/modprobe.d/cis.conf".into(), line.into())];
        refusals(&survey, &debian(), "")
    };
    for line in [
        "install br_netfilter /bin/false",
        "\tinstall  br-netfilter /bin/true\r",
        "blacklist br_netfilter",
    ] {
        assert_one(&with(line), &["br_netfilter", "/etc/modprobe.d/cis.conf", line.trim()]);
    }
    for line in [
        "# blacklist br_netfilter",
        "blacklist br_netfilter_other",
        "options br_netfilter a=1",
        "install br_netfilter /sbin/modprobe --ignore-install br_netfilter && sysctl --system",
    ] {
        assert_eq!(with(line), [""; 0], "{line}");
    }
}

#[test]
fn a_blacklist_does_not_stop_a_module_that_another_depends_on() {
    let mut survey = survey();
    survey.modules.not_loaded = vec!["bridge", "nf_conntrack"];
    let text = "blacklist bridge\ninstall nf_conntrack /bin/false\n";
    survey.modules.modprobe_files = vec![("/etc/modprobe.d/a.conf".into(), text.into())];
    assert_one(&refusals(&survey, &debian(), ""), &["nf_conntrack"]);
}

#[test]
fn a_module_must_be_built_in_or_loadable_unless_the_join_installs_it() {
    let mut survey = survey();
    survey.modules.not_loaded = vec!["overlay", "veth", "bridge"];
    // As in a container, which cannot see what is built in.
    assert_one(&refusals(&survey, &debian(), ""), &["modules overlay:", "/lib/modules/6.1.0"]);

    survey.modules.built_in = "kernel/fs/overlayfs/overlay.ko\n".into();
    survey.modules.on_disk = Some("kernel/net/bridge/bridge.ko: kernel/net/veth.ko\n".into());
    assert_one(&refusals(&survey, &debian(), ""), &["modules veth:", "reboot"]);
    assert_eq!(refusals(&survey, &alma_10("6.12.0-55.el10_0.x86_64"), ""), [""; 0]);

    survey.modules.not_loaded = vec!["overlay", "bridge"];
    survey.modules.loading_is_disabled = true;
    assert_one(&refusals(&survey, &debian(), ""), &["modules bridge:", "kernel.modules_disabled"]);
}

fn alma_10(kernel: &str) -> Facts {
    let os = Os::identify("almalinux", "10.0", "AlmaLinux 10").unwrap();
    Facts { kernel: kernel.into(), ..facts(os, Arch::Arm64) }
}

#[test]
fn the_repositories_are_asked_for_what_this_machine_and_its_settings_need() {
    let names = |facts, extra| {
        let packages = components::required_packages(&inputs(facts, extra));
        Vec::from_iter(packages.into_iter().map(|package| package.name))
    };
    assert_eq!(names(debian(), OVERLAY), ["iptables", "nftables"]);
    assert_eq!(names(debian(), "  containerd: {source: distro}\n"), ["iptables", "containerd"]);
    assert_eq!(
        names(alma_10("6.12.0-55.el10_0.aarch64+64k"), ""),
        ["iptables-nft", "kernel-64k-modules-extra-6.12.0-55.el10_0.aarch64"]
    );
}

#[test]
fn snapshots_need_a_file_system_that_overlayfs_can_write_on() {
    let zfs = |version| FileSystem { version: Some(version), ..of_kind("zfs") };
    for unfit in [of_kind("overlay"), of_kind("nfs4"), of_kind("fuse.sshfs"), zfs(Version(2, 1, 5))]
    {
        assert_one(&mounted("/var", unfit, &debian(), ""), &["/var/lib/containerd", "snapshotter"]);
    }
    for fit in [of_kind("xfs"), of_kind("btrfs"), of_kind("tmpfs"), zfs(Version(2, 2, 0))] {
        assert_eq!(mounted("/var", fit, &debian(), ""), [""; 0]);
    }
}

#[test]
fn another_root_or_snapshotter_counts_whoever_has_set_it() {
    let moved = "  containerd: {config: 'root = \"/data/containerd\"'}\n";
    let native = "  containerd: {config: 'plugins.\"io.containerd.grpc.v1.cri\".containerd.snapshotter = \"native\"'}\n";
    for extra in [moved, native] {
        assert_eq!(mounted("/var", of_kind("overlay"), &debian(), extra), [""; 0]);
    }
    assert_one(&mounted("/data", of_kind("nfs"), &debian(), moved), &["/data/containerd"]);
    let owners = Some("version = 2\nroot = \"/data/owners\"\n".to_owned());
    let facts = Facts { containerd_config: owners, ..debian() };
    assert_one(&mounted("/data", of_kind("nfs"), &facts, ""), &["/data/owners"]);
}

#[test]
fn mount_options_matter_only_where_they_are_in_the_way() {
    let noexec = FileSystem { is_noexec: true, ..of_kind("ext4") };
    assert_one(&mounted("/usr", noexec.clone(), &debian(), ""), &["remount,exec /usr"]);
    assert_eq!(mounted("/var", noexec, &debian(), ""), [""; 0]);

    let read_only = FileSystem { is_read_only: true, ..of_kind("ext4") };
    assert_one(&mounted("/usr", read_only.clone(), &debian(), ""), &["/usr is mounted read-only"]);
    assert_eq!(mounted_after(true, "/usr", read_only, &debian(), ""), [""; 0]);
}

#[test]
fn kubelets_ports_must_be_free_of_all_but_a_kubelet_that_the_join_restarts() {
    let held = |address: &str, unit: &str, extra: &str| {
        let holder = PortHolder {
            address: address.parse().unwrap(),
            process: Some(("k3s-agent".into(), 7)),
            unit: Some(unit.into()),
        };
        refusals(&Survey { port_holders: vec![holder], ..survey() }, &debian(), extra)
    };
    assert_one(
        &held("[::]:10250", "k3s.service", ""),
        &["10250", "k3s-agent (process 7) of k3s.service"],
    );
    assert_one(&held("127.0.0.1:10248", "k3s.service", ""), &["10248", "healthzPort"]);
    assert_eq!(held("[::]:10250", "kubelet.service", ""), [""; 0]);
    assert_eq!(held("10.80.0.5:10248", "k3s.service", ""), [""; 0]);
    assert_eq!(held("[::]:10250", "k3s.service", "  kubelet: {config: {port: 10251}}\n"), [""; 0]);
}

#[test]
fn only_a_lan_inside_the_service_cidr_is_refused() {
    let check = |cidr: &str| preflight::outside_service_cidr(cidr.parse().unwrap(), &debian());
    assert!(check("10.80.0.0/16").is_err() && check("10.96.0.0/12").is_ok());
}

#[test]
fn any_other_overlap_with_the_service_cidr_is_named() {
    let is_free = |address: &str| {
        let networks = [("eth0".to_owned(), address.parse().unwrap())];
        preflight::service_cidr_overlap("172.20.0.0/16".parse().unwrap(), &networks).is_none()
    };
    assert!(!is_free("172.20.3.7/24") && !is_free("172.16.0.7/12"));
    assert!(is_free("172.21.0.7/16") && is_free("172.20.0.10/32") && is_free("2001:db8::1/64"));
}

#[test]
fn a_name_must_fit_in_a_label() {
    assert!(checks::node_name_fits(&"a".repeat(63)).is_ok());
    assert!(checks::node_name_fits(&"a".repeat(64)).is_err());
}
