//! A NodeGroup's settings under a node's own, and what a node needs to be current.
#![allow(clippy::unwrap_used)]

mod support;

use nodegraft_model::config::{Config, GroupSettings, Management, RepairMode};
use nodegraft_model::group::{GroupGoal, NodeState};
use nodegraft_model::{Digest, Version};
use serde_json::{Value, json};

fn under(own: &str, group: Value) -> Config {
    let settings = GroupSettings::read("shops", &group).unwrap();
    let parsed = support::config(own).with_group(settings.as_ref());
    assert_eq!(parsed.errors, []);
    parsed.config.unwrap()
}

#[test]
fn the_nodes_own_file_wins_key_by_key() {
    let own = r#"  node: {zone: mine, labels: {a: mine}}
  kubelet: {config: {evictionHard: {memory.available: 1Gi}}, flags: [--v=1]}
  containerd: {config: "[debug]\nlevel = 'warn'"}
  repair: {mode: auto}
"#;
    let config = under(
        own,
        json!({
            "node": {"labels": {"a": "theirs", "b": "theirs", "topology.kubernetes.io/zone": "theirs"}},
            "kubelet": {
                "config": {"maxPods": 77, "evictionHard": {"memory.available": "2Gi", "pid.available": "5%"}},
                "flags": ["--v=4"],
            },
            "containerd": {"config": "[debug]\nlevel = 'trace'\nformat = 'json'"},
            "repair": {"mode": "report"},
            "firewall": {"podMetadata": "allow"},
        }),
    );
    let labels = ["a", "b", "topology.kubernetes.io/zone"].map(|key| config.labels[key].as_str());
    assert_eq!(labels, ["mine", "theirs", "mine"]);
    assert_eq!(
        json!(config.kubelet.config),
        json!({"maxPods": 77, "evictionHard": {"memory.available": "1Gi", "pid.available": "5%"}})
    );
    assert_eq!(config.kubelet.flag("v"), Some("1"));
    assert_eq!(
        json!(config.containerd.config),
        json!({"debug": {"level": "warn", "format": "json"}})
    );
    assert_eq!(config.repair, RepairMode::Auto);
    assert!(config.firewall.pods_reach_metadata);
    assert_eq!(config.text, support::config(own).text);
}

#[test]
fn a_groups_flag_gives_way_to_the_same_key_in_the_nodes_file() {
    let group = json!({"kubelet": {"flags": ["--max-pods=110 --v=4", "--cluster-dns=192.0.2.1"]}});
    let kubelet =
        under("  kubelet: {config: {maxPods: 50, clusterDNS: [192.0.2.2]}}\n", group).kubelet;
    assert_eq!(Vec::from_iter(kubelet.flags.iter().map(ToString::to_string)), ["--v=4"]);
}

#[test]
fn a_node_that_is_managed_locally_takes_nothing() {
    let own = "  management: local\n";
    assert_eq!(under(own, json!({"repair": {"mode": "report"}})), support::config(own));
}

#[test]
fn a_group_has_no_secrets_and_nothing_that_belongs_to_one_node() {
    let login = "[plugins.'io.containerd.grpc.v1.cri'.registry.configs.'a.test'.auth]\npassword = 'hunter22'";
    for (config, words) in [
        (
            json!({"hybrid": {"ssm": {"activationCode": "hunter22"}}}),
            "spec.config.hybrid: unknown field",
        ),
        (json!({"node": {"taints": ["a=b:NoSchedule"]}}), "spec.config.node.taints: unknown field"),
        (json!({"node": {"labels": {"karpenter.sh/nodepool": "a"}}}), "which a group cannot"),
        (json!({"kubelet": {"flags": ["--node-labels=a=b"]}}), "sets --node-labels"),
        (json!({"kubelet": {"flags": ["--node-ip=192.0.2.1"]}}), "sets --node-ip"),
        (
            json!({"kubelet": {"config": {"staticPodURLHeader": {"a": ["hunter22"]}}}}),
            "every node can read",
        ),
        (json!({"containerd": {"config": login}}), "every node can read"),
        (
            json!({"containerd": {"config": "[x]\nurl = 'https://me:hunter22@a.test'"}}),
            "every node can read",
        ),
        (json!({"containerd": {"config": "not toml"}}), "not valid TOML"),
        (json!({"repair": {"mode": "sometimes"}}), "spec.config.repair.mode"),
    ] {
        let refusal = GroupSettings::read("shops", &config).unwrap_err().one_line();
        assert!(refusal.contains(words) && !refusal.contains("hunter22"), "{refusal}");
    }
}

#[test]
fn settings_whose_names_only_sound_secret_are_allowed() {
    let config = json!({"kubelet": {"config": {
        "authorization": {"mode": "Webhook", "webhook": {"cacheAuthorizedTTL": "5m"}},
        "configMapAndSecretChangeDetectionStrategy": "Watch",
        "featureGates": {"KubeletServiceAccountToken": true},
    }, "flags": ["--feature-gates=SomeSecret=false"]}});
    assert!(GroupSettings::read("shops", &config).unwrap().is_some());
}

#[test]
fn a_config_that_states_nothing_is_none_and_the_groups_name_is_no_part_of_the_digest() {
    for empty in [Value::Null, json!({}), json!({"node": {"labels": {}}})] {
        assert_eq!(GroupSettings::read("shops", &empty), Ok(None));
    }
    let config = json!({"repair": {"mode": "report"}});
    let digest = |name| GroupSettings::read(name, &config).unwrap().unwrap().digest();
    assert_eq!(digest("shops"), digest("labs"));
}

#[test]
fn a_kubelet_that_is_ahead_of_its_group_is_left_there() {
    let state = NodeState {
        management: Management::Cluster,
        settings: None,
        agent_version: Version(0, 2, 0),
        agent_sha256: Digest::of(""),
        packaged: false,
        reboot_needed: Vec::new(),
        is_kept_cordoned: false,
    };
    let needs = |version: &str| {
        let goal = GroupGoal { version: version.parse().ok(), ..GroupGoal::default() };
        goal.needs(&state, Version(1, 33, 4), "amd64").unwrap().version
    };
    assert_eq!(
        ["1.32", "1.33", "1.33.3", "1.33.5", "1.34"].map(needs),
        [false, false, false, true, true]
    );
}
