//! The settings that come from flags and variables, and their place in a `NodeConfig`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::reader::Notes;
use super::tree::{Node, Pair, Value};
use super::{FieldError, closed};
use crate::Secret;
use crate::proxy::Proxy;
use crate::skips::Skips;

/// What the command line and the environment add to a document.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    pub region: Option<String>,
    pub zone: Option<String>,
    /// Each `key=value`, or on the command line `key-` to take an earlier one away.
    pub labels: Vec<String>,
    pub taints: Vec<String>,
    pub install_nvidia: bool,
    pub join: KubeadmJoin,
    /// Counts only where the document names no proxy.
    pub proxy: Option<Proxy>,
    pub skips: Skips,
    pub manifest: Option<String>,
    pub image_provider: Option<String>,
}

/// The values of a `kubeadm join` line.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KubeadmJoin {
    pub endpoint: Option<String>,
    pub token: Option<Secret>,
    pub ca_hashes: Vec<String>,
    pub node_name: Option<String>,
}

impl Overrides {
    /// Where a node keeps those of its `init` commands.
    pub const PATH: &str = "/var/lib/nodegraft/flags.json";
    pub const FORMAT: u32 = 1;

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The text of the file at [`Self::PATH`].
    pub fn to_stored(&self) -> Secret {
        let mut stored = serde_json::json!(self);
        stored["format"] = Self::FORMAT.into();
        Secret::new(crate::render::json(&stored))
    }

    /// The flags as they are typed. Those of a `kubeadm join` line and the variables are left out,
    /// since they can hold secrets.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = Vec::new();
        words.extend(self.region.iter().map(|region| format!("--region={region}")));
        words.extend(self.zone.iter().map(|zone| format!("--zone={zone}")));
        words.extend(self.labels.iter().map(|label| format!("--label={label}")));
        words.extend(self.taints.iter().map(|taint| format!("--taint={taint}")));
        words.extend(self.install_nvidia.then(|| "--install-nvidia-drivers".into()));
        words.extend(self.skips.iter().map(|skip| format!("--skip={}", skip.name())));
        words.extend(self.manifest.iter().map(|place| format!("--manifest-override={place}")));
        words
    }

    pub(super) fn to_tree(&self, notes: &Notes) -> Node {
        let pair = |key: &str, node| Pair { key: key.to_owned(), line: 0, node };
        let map = |pairs| Node::added(Value::Map(pairs));
        let mut labels = BTreeMap::new();
        for label in &self.labels {
            if let Some((key, value)) = label.split_once('=') {
                labels.insert(key, value);
            } else {
                let flaw =
                    FieldError::new(format!("{label:?} has no \"=\""), "Write it as key=value.");
                notes.mistakes.borrow_mut().push(flaw.at(0, "--label"));
            }
        }
        let mut node = Vec::new();
        for (key, value) in [("region", &self.region), ("zone", &self.zone)] {
            node.extend(value.as_deref().map(|value| pair(key, Node::added_text(value))));
        }
        if !labels.is_empty() {
            let labels = labels.into_iter().map(|(key, value)| pair(key, Node::added_text(value)));
            node.push(pair("labels", map(labels.collect())));
        }
        if !self.taints.is_empty() {
            let taints = self.taints.iter().map(|taint| Node::added_text(taint));
            node.push(pair("taints", Node::added(Value::List(taints.collect()))));
        }
        let mut spec = Vec::new();
        spec.extend((!node.is_empty()).then(|| pair("node", map(node))));
        let KubeadmJoin { endpoint, token, ca_hashes, node_name } = &self.join;
        let text = |key, value: Option<&str>| value.map(|value| pair(key, Node::added_text(value)));
        let address = text("apiServerEndpoint", endpoint.as_deref());
        spec.extend(address.map(|address| pair("cluster", map(vec![address]))));
        let manifest = text("manifest", self.manifest.as_deref());
        spec.extend(manifest.map(|place| pair("artifacts", map(vec![place]))));
        let program = text("imageCredentialProvider", self.image_provider.as_deref());
        spec.extend(program.map(|program| pair("kubelet", map(vec![program]))));
        let skips = self.skips.iter().map(|skip| Node::added_text(skip.name())).collect();
        spec.extend(
            (!self.skips.is_empty()).then(|| pair("skip", Node::added(Value::List(skips)))),
        );
        let hashes = Value::List(ca_hashes.iter().map(|one| Node::added_text(one)).collect());
        let bootstrap = [
            text("token", token.as_ref().map(Secret::expose)),
            (!ca_hashes.is_empty()).then(|| pair("caCertHashes", Node::added(hashes))),
            text("nodeName", node_name.as_deref()),
        ];
        let bootstrap: Vec<_> = bootstrap.into_iter().flatten().collect();
        if !bootstrap.is_empty() {
            spec.push(pair("hybrid", map(vec![pair("bootstrapToken", map(bootstrap))])));
        }
        let yes = Node::added(Value::Scalar { text: "true".into(), plain: true });
        spec.extend(self.install_nvidia.then(|| pair("nvidia", map(vec![pair("install", yes)]))));
        if let Some(Proxy { https, http, no_proxy, .. }) = &self.proxy {
            let url = |url: &Option<Secret>| {
                Node::added_text(url.as_ref().map_or(closed::DIRECT, Secret::expose))
            };
            let exempt = no_proxy.iter().map(|one| Node::added_text(one));
            let exempt = pair("noProxy", Node::added(Value::List(exempt.collect())));
            let mut keys = vec![pair("https", url(https)), pair("http", url(http))];
            keys.extend((!no_proxy.is_empty()).then_some(exempt));
            spec.push(pair("proxy", map(keys)));
        }
        map((!spec.is_empty()).then(|| pair("spec", map(spec))).into_iter().collect())
    }
}
