//! What a node says on its Node about its machine, so that people can recognise it.

use std::net::IpAddr;

pub use model::names::HOSTNAME;
use model::{Result, labels};
use serde_json::json;

use crate::{Node, NodeClient};

pub const LAN_ADDRESS: &str = "nodegraft.io/lan-address";
pub const AGENT_VERSION: &str = "nodegraft.io/agent-version";

const MAX_LABEL_LENGTH: usize = 63;

pub struct MachineInfo {
    pub hostname: String,
    /// `None` while the machine has none. The last one then stays on the Node.
    pub lan_address: Option<IpAddr>,
    pub agent_version: &'static str,
    /// The configuration gives the label a value of its own, which stays.
    pub label_is_configured: bool,
}

impl MachineInfo {
    /// `None` if the Node's label is right.
    fn new_label(&self, node: &Node) -> Option<String> {
        let value = label_value(&self.hostname);
        (!self.label_is_configured && node.labels.get(HOSTNAME) != Some(&value)).then_some(value)
    }

    fn new_annotations(&self, node: &Node) -> Vec<(&'static str, String)> {
        let mut wanted =
            vec![(HOSTNAME, self.hostname.clone()), (AGENT_VERSION, self.agent_version.into())];
        wanted.extend(self.lan_address.map(|address| (LAN_ADDRESS, address.to_string())));
        wanted.retain(|(key, value)| node.annotations.get(*key) != Some(value));
        wanted
    }

    pub fn is_on(&self, node: &Node) -> bool {
        self.new_label(node).is_none() && self.new_annotations(node).is_empty()
    }
}

fn label_value(hostname: &str) -> String {
    let is_inner = |c: char| !c.is_ascii_alphanumeric();
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "._".contains(c) { c } else { '-' };
    let start = hostname.trim_start_matches(is_inner).chars().take(MAX_LABEL_LENGTH);
    start.map(allowed).collect::<String>().trim_end_matches(is_inner).to_owned()
}

impl NodeClient {
    /// Makes the changes that `node` lacks. The label keeps its old value while a pod requires that,
    /// since kubelet would end the pod at its next start.
    pub async fn publish_machine_info(&self, info: &MachineInfo, node: &Node) -> Result<()> {
        let mut change = json!({});
        for (key, value) in info.new_annotations(node) {
            change["annotations"][key] = value.into();
        }
        let mut pods_fit = Ok(());
        if let Some(value) = info.new_label(node) {
            let mut after = node.labels.clone();
            after.insert(HOSTNAME.into(), value.clone());
            pods_fit = labels::check_pods_fit(&self.workloads().await?, &node.labels, &after);
            if pods_fit.is_ok() {
                change["labels"][HOSTNAME] = value.into();
            }
        }
        if change != json!({}) {
            self.patch(json!({"metadata": change})).await?;
        }
        pods_fit
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;

    use super::*;

    #[test]
    fn any_host_name_gives_a_valid_label() {
        let long = format!("{}.example.com", "a".repeat(62));
        for (hostname, value) in [
            ("Rack-A_01.Example.COM", "Rack-A_01.Example.COM"),
            ("web.example.com.", "web.example.com"),
            ("(none)", "none"),
            ("Zoë's PC", "Zo--s-PC"),
            ("计算机", ""),
            (&"b".repeat(64), &"b".repeat(63)),
            (&long, &long[..62]),
        ] {
            assert_eq!(label_value(hostname), value);
        }
    }

    #[test]
    fn a_configured_label_and_the_last_address_stay() {
        let mut node = Node::from(core::Node::default());
        node.labels.insert(HOSTNAME.into(), "front-desk".into());
        let said = [(HOSTNAME, "pc"), (LAN_ADDRESS, "192.0.2.7"), (AGENT_VERSION, "0.2.0")];
        node.annotations.extend(said.map(|(key, value)| (key.into(), value.into())));
        let info = || MachineInfo {
            hostname: "pc".into(),
            lan_address: None,
            agent_version: "0.2.0",
            label_is_configured: true,
        };
        assert!(info().is_on(&node));
        assert!(!MachineInfo { label_is_configured: false, ..info() }.is_on(&node));
        assert!(!MachineInfo { agent_version: "0.3.0", ..info() }.is_on(&node));
        assert!(!MachineInfo { lan_address: Some([192, 0, 2, 8].into()), ..info() }.is_on(&node));
    }
}
