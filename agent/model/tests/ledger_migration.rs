//! Ledgers that release 0.1 has written on lab machines mean the same to this one.
//!
//! The `gpu` machine had ufw, swap lines, the overlay and a GPU that nouveau held. The `distro` one had
//! firewalld, Debian's containerd and a label of its owner's. Beside each ledger is what that release's
//! `uninstall --dry-run` has printed for it.
#![allow(clippy::unwrap_used)]

mod support;

use std::collections::{BTreeMap, BTreeSet};

use nodegraft_model::components::{self, Inputs, containerd};
use nodegraft_model::facts::{Facts, Firewall};
use nodegraft_model::ledger::{Applied, Entry, Ledger, Operation, Prior, StoredLedger};
use nodegraft_model::resource::{Id, Kind, Observed};
use nodegraft_model::upgrade::Pins;
use nodegraft_model::{labels, removal, uninstall, upgrade};
use serde_json::{Value, json};
use support::{World, debian, inputs};
use test_support::formats::{documents, fixture};

const CAPTURED: [&str; 6] = [
    "gpu-joining",
    "gpu-joined",
    "gpu-uninstalling",
    "distro-joined",
    "distro-upgrading",
    "distro-uninstalling",
];

fn document(name: &str) -> Value {
    serde_json::from_slice(&fixture(&format!("2/from-1/{name}.json"))).unwrap()
}

fn read(document: Value) -> Ledger {
    serde_json::from_value::<StoredLedger>(document).unwrap().ledger
}

fn written(format: u32, ledger: &Ledger) -> Value {
    let mut document = json!(StoredLedger { format, ledger: ledger.clone() });
    document["format"] = format.into();
    document
}

/// Read in format 1, written in format 2, and read again.
fn migrated(name: &str) -> Ledger {
    read(written(2, &read(document(name))))
}

fn entry<'a>(ledger: &'a Ledger, id: &str) -> &'a Entry {
    &ledger.entries[&Id::try_from(id.to_owned()).unwrap()]
}

fn set(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

/// A machine on which every file is as the ledger has it.
fn world(ledger: Ledger) -> World {
    let file = |entry: &Entry| {
        Some(Observed::File { digest: entry.digest.clone()?, mode: entry.mode?, owner: 0 })
    };
    let mut observed = BTreeMap::new();
    for (id, entry) in &ledger.entries {
        if id.kind == Kind::Archive {
            let members = ledger.members(id);
            let members = members.map(|(id, entry)| (id.name.clone(), file(entry).unwrap()));
            observed.insert(id.clone(), Observed::Members(members.collect()));
        } else {
            observed.extend(file(entry).map(|seen| (id.clone(), seen)));
        }
    }
    World { observed, ledger }
}

/// With a configuration that has no labels, no overlay and no GPUs.
fn pinned_to(pins: &Pins, facts: Facts) -> Inputs {
    let pins = pins.clone();
    Inputs { release: Some(pins.release), runtime: Some(pins.runtime), ..inputs(facts, "") }
}

fn planned_downloads(world: &World, pins: &Pins) -> Vec<String> {
    let changes = world.plan(&pinned_to(pins, debian())).into_iter();
    let downloads = changes.filter(|change| {
        change.resource.as_ref().is_some_and(|resource| resource.spec.download().is_some())
    });
    downloads.map(|change| change.id.name).collect()
}

#[test]
fn nothing_is_lost_on_the_way_to_format_2_and_back() {
    for name in CAPTURED {
        let ledger = migrated(name);
        assert_eq!(ledger, read(document(name)), "{name}");
        assert_eq!(written(1, &ledger)["entries"], document(name)["entries"], "{name}");
    }
}

#[test]
fn every_typed_entry_has_its_form_in_format_1() {
    for document in documents("2/ledger-entries.json") {
        let ledger = read(document);
        assert_eq!(read(written(1, &ledger)), ledger);
    }
}

#[test]
fn an_uninstall_makes_the_changes_that_release_0_1_would_in_its_order() {
    for name in CAPTURED {
        let theirs = String::from_utf8(fixture(&format!("2/from-1/{name}.uninstall.txt"))).unwrap();
        let ours = removal::plan(&migrated(name), false);
        let ours = Vec::from_iter(ours.iter().map(ToString::to_string));
        assert_eq!(ours, Vec::from_iter(theirs.lines()), "{name}");
    }
}

#[test]
fn each_earlier_value_gets_the_type_of_its_kind() {
    let gpu = migrated("gpu-joined");
    let distro = migrated("distro-joined");
    let rules = |rules: &[&str]| Prior::FirewallRules { displaced: Vec::from_iter(set(rules)) };
    for (ledger, id, prior) in [
        (&gpu, "sysctl:net.ipv4.ip_forward", Prior::Sysctl { value: "0".into() }),
        (&gpu, "firewall-policy:FORWARD", Prior::FirewallPolicy { policy: "DROP".into() }),
        (&gpu, "firewall-port:ufw/10250/tcp", rules(&["deny 10250/tcp comment 'not just yet'"])),
        (&gpu, "firewall-port:ufw/41641/udp", Prior::Absent),
        (
            &distro,
            "firewall-port:firewalld/30000-32767/tcp",
            rules(&["running 30022/tcp", "saved 32000-33000/tcp"]),
        ),
        (
            &distro,
            "firewall-trust:source=10.128.0.0/10",
            Prior::Trusted { scope: "running".into() },
        ),
        (
            &distro,
            "package:containerd",
            Prior::Conffile { path: "/etc/containerd/config.toml".into() },
        ),
        (&distro, "unit:containerd.service", Prior::Running),
    ] {
        assert_eq!(entry(ledger, id).prior, prior, "{id}");
    }
    assert_eq!(
        entry(&distro, "packaged-program:/usr/sbin/runc").applied,
        Some(Applied::PackagedFile { package: "runc 1.1.5+ds1-1+deb12u1".into() })
    );
    assert!(matches!(entry(&gpu, "eviction:nouveau").applied, Some(Applied::Boot { .. })));
    assert!(containerd::is_ours(&gpu) && containerd::is_ours(&distro));
}

#[test]
fn a_package_set_knows_its_packages_whether_or_not_its_install_has_ended() {
    let driver = ["libnvidia-ml1", "nvidia-driver-cuda", "nvidia-kernel-open-dkms"];
    let toolkit = ["nvidia-container-toolkit", "nvidia-container-toolkit-base"];
    let installed = set(&[&driver[..], &toolkit].concat());
    for name in ["gpu-joining", "gpu-joined"] {
        let ledger = migrated(name);
        let added = |id| entry(&ledger, id).added_among(&installed);
        assert_eq!(added("suite:nvidia-driver"), set(&driver), "{name}");
        assert_eq!(added("suite:nvidia-container-toolkit"), set(&toolkit), "{name}");
    }
}

#[test]
fn nothing_is_downloaded_again() {
    for name in ["gpu-joined", "distro-joined"] {
        let world = world(migrated(name));
        assert_eq!(planned_downloads(&world, &world.ledger.pins().unwrap()), [""; 0], "{name}");
    }
}

#[test]
fn an_upgrade_can_go_on_or_back_with_no_network() {
    let world = world(migrated("distro-upgrading"));
    let ledger = &world.ledger;
    let upgrade = ledger.upgrade().unwrap();
    assert_eq!(upgrade.phase, upgrade::Phase::Switching);
    assert_eq!(ledger.restarts_owed, set(&["kubelet.service"]));
    assert!(planned_downloads(&world, &upgrade.from).contains(&"/usr/bin/kubelet".into()));
    assert!(!planned_downloads(&world, &upgrade.to).contains(&"/usr/bin/kubelet".into()));
    for side in [&upgrade.from, &upgrade.to] {
        for resource in components::desire(&pinned_to(side, debian())).unwrap().resources {
            let Some(download) = resource.spec.download() else { continue };
            assert!(ledger.known_digest(&resource.id(), &download.url).is_some(), "{download:?}");
        }
    }
}

#[test]
fn an_uninstall_goes_on_from_its_phase() {
    for name in ["gpu-uninstalling", "distro-uninstalling"] {
        let Some(Operation::Removing(removal)) = migrated(name).operation else { panic!("{name}") };
        assert_eq!(removal.phase, uninstall::Phase::Undoing);
        assert!(removal.brought_runtime && !removal.keep_runtime);
    }
}

#[test]
fn only_what_its_component_prunes_goes_when_it_is_no_longer_configured() {
    let world = world(migrated("gpu-joined"));
    let pruned = |firewall| {
        let facts = Facts { firewall, ..debian() };
        let changes = world.plan(&pinned_to(&world.ledger.pins().unwrap(), facts)).into_iter();
        let removed = changes.filter(|change| change.resource.is_none()).map(|change| change.id);
        let others = removed.filter(|id| !matches!(id.kind, Kind::File | Kind::Label));
        Vec::from_iter(others.map(|id| id.to_string()))
    };
    for firewall in [None, Some(Firewall::Ufw)] {
        let mut pruned = pruned(firewall);
        pruned.sort();
        assert_eq!(
            pruned,
            [
                "autostart nodegraft-gpu.service",
                "firewall-policy FORWARD",
                "firewall-port ufw/10250/tcp",
                "firewall-port ufw/10256/tcp",
                "firewall-port ufw/30000-32767/tcp",
                "firewall-port ufw/41641/udp",
                "swap-lines /etc/fstab",
                "unit nodegraft-gpu.service"
            ]
        );
    }
}

#[test]
fn a_label_goes_back_to_its_owners_value() {
    let ledger = migrated("distro-joined");
    let desired = components::desire(&pinned_to(&ledger.pins().unwrap(), debian())).unwrap();
    let now = BTreeMap::from([("team".to_owned(), "ours".to_owned())]);
    assert_eq!(labels::after_reconcile(&now, &desired, &ledger)["team"], "theirs");
}

#[test]
fn a_ledger_leaves_format_1_only_for_what_that_cannot_hold() {
    for name in CAPTURED {
        assert_eq!(StoredLedger::replacing(1, migrated(name)).format, 1, "{name}");
        assert_eq!(StoredLedger::replacing(2, migrated(name)).format, 2, "{name}");
    }
    for document in documents("2/ledger.json") {
        assert_eq!(StoredLedger::replacing(1, read(document)).format, 2);
    }
}
