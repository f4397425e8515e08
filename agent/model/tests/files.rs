//! The text of generated files.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::components::desire;
use nodegraft_model::facts::{Containerd, Facts};
use nodegraft_model::resource::{Id, Kind, Spec};
use nodegraft_model::runtime::Offers;
use nodegraft_model::{Minor, Version};
use support::{debian, inputs, text_of};

const CONTAINERD: &str = "/etc/containerd/config.toml";
const VERSION_3: &str =
    "[plugins.\"io.containerd.cri.v1.images\".pinned_images]\nsandbox = \"mirror.test/pause:3.10\"";

fn with_toml(toml: &str) -> String {
    format!("  containerd: {{config: {toml:?}}}\n")
}

fn containerd_config(facts: Facts, toml: &str) -> toml::Table {
    text_of(&desire(&inputs(facts, &with_toml(toml))).unwrap(), CONTAINERD).parse().unwrap()
}

#[test]
fn every_file_of_a_node() {
    let extra = "  node: {zone: a, taints: ['db=x:NoSchedule']}\n  kubelet: {config: {maxPods: 20}, flags: [--v=4]}\n";
    let desired = desire(&inputs(Facts { resolver_stub: true, ..debian() }, extra)).unwrap();
    let files = desired.resources.iter().filter_map(|resource| match &resource.spec {
        Spec::File { path, text, mode } if !path.ends_with(".service") => {
            Some(format!("==> {path} {mode:o}\n{}", text.expose()))
        }
        _ => None,
    });
    insta::assert_snapshot!(files.collect::<Vec<_>>().join("\n"));
}

#[test]
fn kubelet_before_1_29_has_no_drop_ins() {
    let config = support::config("  kubelet: {config: {evictionHard: {memory.available: 1Gi}}}\n");
    let desired =
        desire(&support::inputs_at(Minor(1, 28), debian(), config, &Offers::default())).unwrap();
    let main: serde_json::Value =
        serde_json::from_str(text_of(&desired, "/etc/kubernetes/kubelet/config.json")).unwrap();
    assert_eq!(main["evictionHard"]["memory.available"], "1Gi");
    assert_eq!(main["evictionHard"]["nodefs.available"], "10%");
    let flags = text_of(&desired, "/etc/eks/kubelet/environment");
    assert!(flags.contains("--pod-infra-container-image=") && !flags.contains("--config-dir"));
}

#[test]
fn settings_add_to_a_containerd_section_and_do_not_replace_it() {
    let fragment = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\nenable_cdi = true";
    let facts = Facts {
        containerd_fragments: vec![("/etc/containerd/config.d/host.toml".into(), fragment.into())],
        ..debian()
    };
    let config = containerd_config(
        facts,
        "[plugins.\"io.containerd.grpc.v1.cri\".containerd]\nsnapshotter = \"zfs\"",
    );
    let cri = &config["plugins"]["io.containerd.grpc.v1.cri"];
    assert_eq!(cri["enable_cdi"].as_bool(), Some(true));
    assert_eq!(cri["containerd"]["snapshotter"].as_str(), Some("zfs"));
    assert_eq!(
        cri["containerd"]["runtimes"]["runc"]["options"]["SystemdCgroup"].as_bool(),
        Some(true)
    );
}

#[test]
fn version_3_keys_move_the_whole_file_to_version_3() {
    let desired = desire(&inputs(debian(), &with_toml(VERSION_3))).unwrap();
    let image = Id::new(Kind::Image, "mirror.test/pause:3.10");
    assert!(desired.resources.iter().any(|resource| resource.id() == image));
    insta::assert_snapshot!(text_of(&desired, CONTAINERD));
}

#[test]
fn version_3_keys_are_refused_for_containerd_1() {
    let containerd = Some(Containerd {
        version: Version(1, 7, 28),
        has_runc: true,
        has_unit: true,
        limits_open_files: true,
    });
    let problem =
        desire(&inputs(Facts { containerd, ..debian() }, &with_toml(VERSION_3))).unwrap_err();
    assert!(problem.cause.contains("1.7.28"), "{problem}");
}

#[test]
fn mirrors_switch_the_hosts_directory_off() {
    let mirror = "[plugins.\"io.containerd.grpc.v1.cri\".registry.mirrors.\"docker.io\"]\nendpoint = [\"https://m.test\"]";
    let config = containerd_config(debian(), mirror);
    assert_eq!(
        config["plugins"]["io.containerd.grpc.v1.cri"]["registry"]["config_path"].as_str(),
        Some("")
    );
}

#[test]
fn a_containerd_that_keeps_layers_gets_one_hosts_directory() {
    let keeps = "[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndiscard_unpacked_layers = false";
    let config = containerd_config(debian(), keeps);
    let registry = &config["plugins"]["io.containerd.grpc.v1.cri"]["registry"];
    assert_eq!(registry["config_path"].as_str(), Some("/etc/containerd/certs.d"));
}

#[test]
fn an_earlier_containerd_keeps_its_data_directory() {
    let facts = Facts { containerd_config: Some("root = '/data/containerd'\n[plugins.'io.containerd.cri.v1.images']\nsnapshotter = 'zfs'".into()), ..debian() };
    let config = containerd_config(facts, "oom_score = 0");
    assert_eq!(config["root"].as_str(), Some("/data/containerd"));
    assert_eq!(
        config["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]["snapshotter"].as_str(),
        Some("zfs")
    );
}
