//! What the components say about reverts, reloads and their residue.
#![allow(clippy::unwrap_used)]

mod support;

use std::path::Path;

use nodegraft_model::components::{self, Cleanup, Reader, Stage, Teardown};
use nodegraft_model::config::Config;
use nodegraft_model::ledger::{Entry, Goal, Ledger, Prior};
use nodegraft_model::resource::{Hook, Id, Kind};
use nodegraft_model::uninstall::Removal;
use nodegraft_model::{paths, removal};
use serde_json::json;
use support::{config, debian, inputs};

fn uninstall(force: bool) -> Removal {
    let drain = json!({"cordon": false, "evict": false, "timeout": {"secs": 1, "nanos": 0}});
    let removal = json!({
        "phase": "undoing", "drain": drain, "deregister": true, "force": force,
        "brought_runtime": true, "keep_runtime": false,
    });
    serde_json::from_value(removal).unwrap()
}

fn node(goal: Goal) -> Ledger {
    Ledger { goal: Some(goal), runtime: inputs(debian(), "").runtime, ..Ledger::default() }
}

/// The directories whose content may be deleted once the ledger's entries are reverted.
fn emptied_last(ledger: &Ledger, removal: &Removal) -> Vec<String> {
    let cleanups =
        components::residue(Stage::Reverted, &Teardown { ledger, removal, config: None });
    let emptied = cleanups.into_iter().filter_map(|cleanup| match cleanup {
        Cleanup::Tree(directory) | Cleanup::Entries { directory, .. } => Some(directory),
        _ => None,
    });
    emptied.map(|directory| directory.display().to_string()).collect()
}

fn after_pods(config: &Config) -> Vec<Cleanup> {
    let teardown =
        Teardown { ledger: &node(Goal::Joined), removal: &uninstall(true), config: Some(config) };
    components::residue(Stage::AfterPods, &teardown)
}

#[test]
fn data_goes_only_with_force_and_only_where_it_is_ours() {
    let runtime = "/var/lib/containerd";
    let of_node = ["/var/lib/cni", "/etc/cni/net.d", "/var/log/pods", "/var/log/containers"];
    let joined = node(Goal::Joined);
    assert_eq!(emptied_last(&joined, &uninstall(false)), [""; 0]);
    assert_eq!(emptied_last(&joined, &uninstall(true)), [&[runtime][..], &of_node].concat());
    assert_eq!(emptied_last(&node(Goal::Installed), &uninstall(true)), [runtime]);
    assert_eq!(emptied_last(&joined, &Removal { keep_runtime: true, ..uninstall(true) }), of_node);
    let found_there = Removal { brought_runtime: false, ..uninstall(true) };
    assert_eq!(emptied_last(&joined, &found_there), of_node);
}

#[test]
fn volumes_are_unmounted_first_and_only_kubelets_own_names_go() {
    let cleanups = after_pods(&config("  kubelet: {flags: [--root-dir=/srv]}\n"));
    let [Cleanup::MountsBelow(pods), Cleanup::MountsBelow(plugins), rest @ ..] = &cleanups[..]
    else {
        panic!("{cleanups:?}")
    };
    assert_eq!([pods, plugins], [Path::new("/srv/pods"), Path::new("/srv/plugins")]);
    let goes = |path: &str| {
        rest.iter().any(|cleanup| match cleanup {
            Cleanup::Tree(directory) => Path::new(path).starts_with(directory),
            Cleanup::Entries { directory, chosen } => {
                let below = Path::new(path).strip_prefix(directory).ok();
                below.and_then(|below| below.iter().next()?.to_str()).is_some_and(chosen)
            }
            _ => false,
        })
    };
    assert!(goes("/srv/pods/0a1b2c3d-0000-1111-2222-333344445555/volumes"));
    assert!(goes("/srv/cpu_manager_state") && goes("/var/lib/kubelet/pki"));
    for theirs in ["/srv/database", "/srv/pods/notes", "/srv/plugins/csi/volume", "/srv/pki"] {
        assert!(!goes(theirs), "{theirs}");
    }
}

#[test]
fn the_backups_and_others_files_in_the_state_directory_stay() {
    for ours in ["cache", "identity", "ledger.json", "overlay.json", "proxy.json", "taints.json"] {
        assert!(components::is_own_state(ours), "{ours}");
    }
    assert!(!components::is_own_state("originals") && !components::is_own_state("lost+found"));
}

#[test]
fn a_shared_package_or_module_is_reverted_only_by_a_rule_whoever_has_recorded_it() {
    let mut ledger = Ledger::default();
    for (kind, name) in [
        (Kind::Package, "containerd.io"),
        (Kind::Package, "iptables"),
        (Kind::Module, "br_netfilter"),
        (Kind::Module, "overlay"),
    ] {
        ledger.claim(Id::new(kind, name), Entry::new("nodeadm", Prior::Absent));
    }
    let reverted = |keep_runtime| {
        Vec::from_iter(
            removal::plan(&ledger, keep_runtime).into_iter().map(|change| change.id.name),
        )
    };
    assert_eq!(reverted(false), ["br_netfilter", "containerd.io"]);
    assert_eq!(reverted(true), ["br_netfilter"]);
}

#[test]
fn a_file_is_known_by_its_path_to_need_a_reload() {
    let unit = |path| match components::reader_of(path)? {
        Reader::Systemd => Some("systemd"),
        Reader::Service(service) => Some(service.unit),
    };
    assert_eq!(unit(paths::SWAP_TARGET), Some("systemd"));
    assert_eq!(unit(paths::NETWORK_MANAGER_SETTINGS), Some("NetworkManager.service"));
    assert_eq!(unit(paths::FAPOLICYD_RULES), Some("fapolicyd.service"));
    assert_eq!(unit("/etc/systemd/system.conf"), None);
}

#[test]
fn only_kubelet_is_kept_down_on_a_removed_node() {
    let resources = components::desire(&inputs(debian(), "")).unwrap().resources;
    let guarded =
        resources.iter().filter(|resource| resource.before_change.contains(&Hook::RefuseIfRetired));
    let guarded = Vec::from_iter(guarded.map(|resource| resource.id().to_string()));
    assert_eq!(guarded, ["autostart kubelet.service", "unit kubelet.service"]);
}
