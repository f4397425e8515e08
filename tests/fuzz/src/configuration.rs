//! What users write, in files and in the cluster.

use model::Minor;
use model::components::desire;
use model::config::{self, GroupSettings, Overrides};
use model::group::NodeState;
use model::rollout::{Request, RolloutProgress};
use model::runtime::Offers;
use test_support::formats::fixture;

use crate::Parser;
use crate::world::{self, SSM, debian, inputs_at};

pub const NODE: Parser = Parser { name: "node-config", seeds: node_seeds, check: node };
pub const HUB: Parser = Parser {
    name: "hub-config",
    seeds: || vec![fixture("1/hub.yaml"), include_bytes!("../../../examples/hub.yaml").into()],
    check: |bytes| config::read_hub(bytes).is_ok(),
};
/// A NodeGroup's settings, and the annotations of a Node.
pub const FROM_CLUSTER: Parser = Parser { name: "groups", seeds: group_seeds, check: group };

fn node_seeds() -> Vec<Vec<u8>> {
    let part = format!("--b\nContent-Type: application/node.eks.aws\n\n{SSM}\n");
    let multipart = format!("Content-Type: multipart/mixed; boundary=b\n\n{part}{part}--b--\n");
    let aliases =
        format!("{SSM}  node: {{labels: &a {{a: b}}}}\n  kubelet: {{config: {{<<: *a}}}}");
    let pool = include_str!("../../../examples/pool.yaml").to_owned();
    let registries = format!(
        "{SSM}  containerd: {{registries: {{'a.io:5': {{mirrors: [b.io/v2/c], fallback: false, caFile: /d}}}}}}"
    );
    let overlay = format!(
        "{SSM}  overlay: {{hub: [a.io], portMapping: true}}\n  autonomy: {{enabled: true, holdPodsFor: 2h}}\n  \
         firewall: {{allow: [{{ports: 1-2/tcp, from: [10.0.0.0/8]}}]}}\n  metrics: {{listen: 'overlay:1'}}"
    );
    let mut seeds = ["1/node.yaml", "1/node-ssm.yaml", "1/node-token.yaml"].map(fixture).to_vec();
    seeds.extend([multipart, aliases, pool, registries, overlay].map(String::into_bytes));
    seeds
}

/// What is saved must read the same, and must lead to a plan.
fn node(bytes: &[u8]) -> bool {
    let with_flag = Overrides { labels: vec!["added=1".into()], ..Overrides::default() };
    let reading = config::read(bytes, &with_flag);
    assert_eq!(reading.config.is_some(), reading.errors.is_empty());
    let Some(config) = reading.config else { return false };
    let saved = config::read(config.text.expose().as_bytes(), &Overrides::default());
    assert_eq!(saved.config.as_ref(), Some(&config), "{:?}", saved.errors);
    let _ = desire(&inputs_at(Minor(1, 34), debian(), config, &Offers::default()));
    true
}

fn group_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        r#"{"node": {"labels": {"a": "b"}}, "kubelet": {"flags": ["--v=2"], "config": {"maxPods": 9}}}"#,
        r#"{"containerd": {"config": "[debug]\nlevel = 'info'"}, "repair": {"mode": "report"}}"#,
        r#"{"firewall": {"allow": [{"ports": "22/tcp"}]}, "autonomy": {"enabled": true}}"#,
        r#"{"group": "shops", "id": "a1"}"#,
        r#"{"version": "1.34"}"#,
    ];
    seeds.map(Into::into).into()
}

/// Settings that a group accepts must be valid under a node's file too.
fn group(bytes: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let _ = RolloutProgress::parse(text);
    if let Some(state) = NodeState::parse(text) {
        assert_eq!(NodeState::parse(&state.annotation()), Some(state));
    }
    let json = serde_json::from_str(text).unwrap_or_default();
    let Ok(Some(settings)) = GroupSettings::read("shops", &json) else {
        return Request::parse(text).is_ok();
    };
    let combined = world::config("").with_group(Some(&settings));
    assert!(combined.config.is_some(), "{:?}", combined.errors);
    true
}
