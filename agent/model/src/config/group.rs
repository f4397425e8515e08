//! The settings that a NodeGroup lays under the files of its nodes.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::reader::{Field, Notes};
use super::yaml::{self, Node, Value};
use super::{Config, Containerd, Flag, GroupSettings, firewall, merge, metrics, node, spec};
use crate::diagnostic::{Diagnostic, FieldError};
use crate::runtime::config_file;
use crate::{Digest, Problem, Result, pool, redact};

const BLOCKS: [&str; 7] =
    ["node", "kubelet", "containerd", "firewall", "repair", "metrics", "autonomy"];
/// They say which node this is, or act only when it registers.
const FLAGS_OF_ONE_NODE: [&str; 4] =
    ["node-ip", "node-labels", "provider-id", "register-with-taints"];
const KEYS_OF_ONE_NODE: [&str; 2] = ["providerID", "registerWithTaints"];
const MAX_ERRORS: usize = 5;

/// The parts that are not merged as YAML.
pub(super) struct Parts {
    labels: BTreeMap<String, String>,
    kubelet_flags: Vec<Flag>,
    containerd: Containerd,
}

impl GroupSettings {
    /// Checks `config` by itself. Gives `None` if it states nothing.
    pub fn read(group: &str, config: &Json) -> Result<Option<Self>> {
        if is_empty(config) {
            return Ok(None);
        }
        let mut config = config.clone();
        config.sort_all_objects();
        let settings = Self { group: group.into(), text: config.to_string() };
        let notes = Notes::default();
        if let Some(tree) = settings.tree(&notes) {
            check(&config_field(&tree, &notes));
        }
        let errors = notes.errors.take();
        if errors.is_empty() {
            return Ok(Some(settings));
        }
        let shown = errors.iter().take(MAX_ERRORS);
        let problems = shown.map(|Diagnostic { field, cause, fix, .. }| {
            Problem::new(format!("spec.{field}"), cause, fix)
        });
        Problem::all("spec.config is invalid", problems.collect()).map(|()| None)
    }

    /// It does not depend on the group's name, so a node that moves to a like group stays as it is.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.text)
    }

    /// The labels that it gives a node.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let notes = Notes::default();
        let labels = |tree| Parts::of(&config_field(&tree, &notes)).labels;
        self.tree(&notes).map(labels).unwrap_or_default()
    }

    /// Puts the node's own `spec` over these settings.
    pub(super) fn lay_under(&self, root: &mut Node, notes: &Notes) -> Option<Parts> {
        let tree = self.tree(notes)?;
        let mut parts = Parts::of(&config_field(&tree, notes));
        // kubelet lets a flag win over the key of the same name.
        let own_keys = match root.at(&["spec", "kubelet", "config"]).map(|keys| &keys.value) {
            Some(Value::Map(pairs)) => {
                pairs.iter().map(|pair| pair.key.to_ascii_lowercase()).collect()
            }
            _ => BTreeSet::new(),
        };
        parts
            .kubelet_flags
            .retain(|flag| !own_keys.contains(&flag.name.replace('-', "").to_ascii_lowercase()));
        let mut base = tree.get("config")?.clone();
        merge::remove(&mut base, &["node"]);
        merge::remove(&mut base, &["kubelet", "flags"]);
        merge::remove(&mut base, &["containerd", "config"]);
        let spec = root.at_mut(&["spec"])?;
        merge::merge(&mut base, spec.clone(), &mut vec!["spec".into()]);
        *spec = base;
        Some(parts)
    }

    /// It has the one key `config`, so that errors name their fields as the group does.
    fn tree(&self, notes: &Notes) -> Option<Node> {
        let parsed = yaml::parse(&format!("{{\"config\":{}}}", self.text), 0).map_err(|error| {
            notes.errors.borrow_mut().push(Diagnostic { field: "config".into(), ..error });
        });
        parsed.ok()?.pop()
    }
}

fn config_field<'a>(tree: &'a Node, notes: &'a Notes) -> Field<'a> {
    Field::root(tree, notes).section(&["config"]).get("config")
}

impl Parts {
    fn of(config: &Field<'_>) -> Self {
        let blocks = config.section(&BLOCKS);
        Self {
            labels: node::labels(&blocks.get("node").section(&["labels"]).get("labels")),
            kubelet_flags: spec::kubelet(&blocks.get("kubelet")).flags,
            containerd: spec::containerd(&blocks.get("containerd")),
        }
    }

    /// The node's own labels win, and so do those of its pool.
    pub(super) fn add_to(self, config: &mut Config) {
        for (key, value) in self.labels {
            config.labels.entry(key).or_insert(value);
        }
        config.kubelet.flags.splice(..0, self.kubelet_flags);
        let own = std::mem::take(&mut config.containerd.config);
        config.containerd.config = config_file::laid_under(self.containerd.config, own);
    }
}

fn is_empty(value: &Json) -> bool {
    value.is_null() || value.as_object().is_some_and(|map| map.values().all(is_empty))
}

fn check(config: &Field<'_>) {
    let blocks = config.section(&BLOCKS);
    let in_own_file = |what: &str, why: &str| {
        FieldError::new(format!("sets {what}, {why}"), "Put it in each node's own file.")
    };
    let of_one_node = |what: &str| in_own_file(what, "which a group cannot");

    let field = blocks.get("node").section(&["labels"]).get("labels");
    let labels = node::labels(&field);
    for key in [pool::LABEL, crate::names::HOSTNAME] {
        if labels.contains_key(key) {
            field.report(of_one_node(key));
        }
    }

    let field = blocks.get("kubelet");
    let kubelet = spec::kubelet(&field);
    for flag in kubelet.flags.iter().filter(|flag| FLAGS_OF_ONE_NODE.contains(&&*flag.name)) {
        field.report(of_one_node(&format!("--{}", flag.name)));
    }
    for key in KEYS_OF_ONE_NODE.into_iter().filter(|key| kubelet.config.contains_key(*key)) {
        field.report(of_one_node(key));
    }
    let secret =
        || in_own_file("a login, a header or another secret", "and every node can read it");
    let states_secret = |field: &Field<'_>| {
        field.node().is_some_and(|node| redact::has_secret(&node.to_json().to_string()))
    };
    if kubelet.setting("manifest-url-header", "staticPodURLHeader").is_some()
        || states_secret(&field)
    {
        field.report(secret());
    }

    let field = blocks.get("containerd");
    let containerd = spec::containerd(&field);
    if redact::has_secret(&containerd.config.to_string()) || states_secret(&field) {
        field.report(secret());
    }

    firewall::read(&blocks.get("firewall"), true);
    super::autonomy::read(&blocks.get("autonomy"));
    spec::repair_mode(&blocks.get("repair"));
    metrics::of_node(&blocks.get("metrics"), true);
}
