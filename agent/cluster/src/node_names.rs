//! Finds the Node that a person means by a name or a host name.
//!
//! A node writes its host name itself, and could write any. So a real name always comes first.

use model::names::{is_dns_name, means_host};
use model::{Problem, Result};

use crate::Node;
use crate::admin::Admin;
use crate::machine_info::{HOSTNAME, LAN_ADDRESS};
use crate::overlay_peers::{Lookup, Records};

pub const LIST_NAMES: &str = "`kubectl get nodes -L nodegraft.io/hostname` lists the names.";

impl Admin {
    /// The name of the Node that has this name or host name, and otherwise the text itself. The name
    /// of an overlay peer whose Node is gone is never taken for a host name.
    pub async fn resolve_name(&self, text: &str) -> Result<String> {
        let records = Records::new(self.client.clone());
        if is_dns_name(text)
            && (matches!(records.look_up(text).await?, Lookup::Node | Lookup::Lost)
                || records.node(text).await?.is_some())
        {
            return Ok(text.into());
        }
        let nodes = self.nodes(HOSTNAME).await?;
        Ok(find(&nodes, text)?.map_or(text, |node| &node.name).into())
    }
}

/// Fails if the text is the host name of several Nodes, and the name of none.
pub fn find<'a>(nodes: &'a [Node], text: &str) -> Result<Option<&'a Node>> {
    let named = nodes.iter().find(|node| node.name == text);
    if named.is_some() || is_managed_instance(text) {
        return Ok(named);
    }
    match Vec::from_iter(nodes.iter().filter(|node| has_hostname(node, text)))[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        ref several => Err(Problem::new(
            format!("cannot tell which node {text:?} is"),
            format!(
                "several have that host name: {}",
                Vec::from_iter(several.iter().copied().map(with_address)).join(", ")
            ),
            "Give the Node's name.",
        )),
    }
}

/// As SSM makes them. A host may well be called `mi-server`.
fn is_managed_instance(text: &str) -> bool {
    let digits = text.strip_prefix("mi-").unwrap_or_default();
    digits.len() == 17 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn has_hostname(node: &Node, text: &str) -> bool {
    let mut names = node.labels.get(HOSTNAME).into_iter().chain(node.annotations.get(HOSTNAME));
    names.any(|hostname| means_host(text, hostname))
}

fn with_address(node: &Node) -> String {
    let said = node.annotations.get(LAN_ADDRESS);
    match said.and_then(|address| address.parse::<std::net::IpAddr>().ok()) {
        Some(address) => format!("{} at {address}", node.name),
        None => node.name.clone(),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;

    use super::*;

    const GONE: &str = "mi-0123456789abcdef0";

    fn nodes(hostnames: &[&str]) -> Vec<Node> {
        let node = |(index, hostname): (usize, &&str)| Node {
            name: format!("n{index}"),
            annotations: [
                (HOSTNAME.into(), hostname.to_string()),
                (LAN_ADDRESS.into(), format!("192.0.2.{index}")),
            ]
            .into(),
            ..core::Node::default().into()
        };
        hostnames.iter().enumerate().map(node).collect()
    }

    #[test]
    fn a_unique_host_name_finds_its_node_but_never_beats_a_name() {
        let nodes = nodes(&["Web.Example.com", "n0", "mi-server", GONE, ""]);
        for (text, found) in [
            ("web.example.com", Some("n0")),
            ("WEB", Some("n0")),
            ("n0", Some("n0")),
            ("mi-server", Some("n2")),
            ("web.example", None),
            (GONE, None),
            ("", None),
        ] {
            assert_eq!(find(&nodes, text).unwrap().map(|node| &*node.name), found, "{text}");
        }
    }

    #[test]
    fn a_shared_host_name_is_refused_with_the_candidates() {
        let nodes = nodes(&["web", "web.example.com", "db"]);
        let cause = find(&nodes, "web").unwrap_err().cause;
        assert_eq!(cause, "several have that host name: n0 at 192.0.2.0, n1 at 192.0.2.1");
        assert_eq!(find(&nodes, "web.example.com").unwrap().unwrap().name, "n1");
    }
}
