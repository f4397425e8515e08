//! The settings that come from flags and variables, and the `NodeConfig` keys that they set.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::reader::Notes;
use super::yaml::{Node, Pair, Value};
use crate::Secret;
use crate::diagnostic::FieldError;
use crate::proxy::{DIRECT, Proxy};
use crate::skips::Skips;

/// What the command line and the environment add to a document.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    pub region: Option<String>,
    pub zone: Option<String>,
    /// Each `key=value`, or on the command line `key-` to remove an earlier one.
    pub labels: Vec<String>,
    pub taints: Vec<String>,
    pub install_nvidia: bool,
    /// Each `host:port`. They take the place of the document's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hubs: Vec<String>,
    pub join: KubeadmJoin,
    /// Applies only if the document names no proxy.
    pub proxy: Option<Proxy>,
    pub skips: Skips,
    pub manifest: Option<String>,
    pub image_provider: Option<String>,
}

/// The values of a `kubeadm join` line.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KubeadmJoin {
    pub endpoint: Option<String>,
    pub token: Option<Secret>,
    pub ca_hashes: Vec<String>,
    pub node_name: Option<String>,
}

impl Overrides {
    /// Where a node saves the flags of its `init` commands.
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
        words.extend(self.hubs.iter().map(|hub| format!("--hub={hub}")));
        if self.install_nvidia {
            words.push("--install-nvidia-drivers".into());
        }
        words.extend(self.skips.iter().map(|skip| format!("--skip={}", skip.name())));
        words.extend(self.manifest.iter().map(|url| format!("--manifest-override={url}")));
        words
    }

    /// As the part of a `NodeConfig` that has the same effect.
    pub(super) fn to_tree(&self, notes: &Notes) -> Node {
        let join = &self.join;
        let bootstrap = map([
            ("token", text(join.token.as_ref().map(Secret::expose))),
            ("caCertHashes", list(&join.ca_hashes)),
            ("nodeName", text(join.node_name.as_deref())),
        ]);
        let node = map([
            ("region", text(self.region.as_deref())),
            ("zone", text(self.zone.as_deref())),
            ("labels", self.labels_tree(notes)),
            ("taints", list(&self.taints)),
        ]);
        let image_provider = text(self.image_provider.as_deref());
        let yes = Node::added(Value::Scalar { text: "true".into(), plain: true });
        let spec = map([
            ("node", node),
            ("cluster", map([("apiServerEndpoint", text(join.endpoint.as_deref()))])),
            ("artifacts", map([("manifest", text(self.manifest.as_deref()))])),
            ("kubelet", map([("imageCredentialProvider", image_provider)])),
            ("skip", list(self.skips.iter().map(|skip| skip.name()))),
            ("hybrid", map([("bootstrapToken", bootstrap)])),
            ("nvidia", if self.install_nvidia { map([("install", Some(yes))]) } else { None }),
            ("overlay", map([("hub", list(&self.hubs))])),
            ("proxy", self.proxy.as_ref().and_then(proxy_tree)),
        ]);
        map([("spec", spec)]).unwrap_or(Node::added(Value::Map(Vec::new())))
    }

    fn labels_tree(&self, notes: &Notes) -> Option<Node> {
        let mut labels = BTreeMap::new();
        for label in &self.labels {
            if let Some((key, value)) = label.split_once('=') {
                labels.insert(key, Some(Node::added_text(value)));
            } else {
                let cause = format!("{label:?} has no \"=\"");
                let error = FieldError::new(cause, "Write it as key=value.");
                notes.errors.borrow_mut().push(error.at(0, "--label"));
            }
        }
        map(labels)
    }
}

fn proxy_tree(proxy: &Proxy) -> Option<Node> {
    let url = |url: &Option<Secret>| text(Some(url.as_ref().map_or(DIRECT, Secret::expose)));
    map([
        ("https", url(&proxy.https)),
        ("http", url(&proxy.http)),
        ("noProxy", list(&proxy.no_proxy)),
    ])
}

pub(super) fn text(value: Option<&str>) -> Option<Node> {
    value.map(Node::added_text)
}

/// `None` if it would be empty.
fn list(items: impl IntoIterator<Item = impl AsRef<str>>) -> Option<Node> {
    let items: Vec<_> = items.into_iter().map(|item| Node::added_text(item.as_ref())).collect();
    if items.is_empty() { None } else { Some(Node::added(Value::List(items))) }
}

/// Leaves out the keys that have no value. `None` if it would be empty.
pub(super) fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Option<Node>)>) -> Option<Node> {
    let pair = |(key, node): (&str, _)| Some(Pair { key: key.to_owned(), line: 0, node: node? });
    let pairs: Vec<_> = entries.into_iter().filter_map(pair).collect();
    if pairs.is_empty() { None } else { Some(Node::added(Value::Map(pairs))) }
}
