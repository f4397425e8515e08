//! Compares flags with the same settings in a document.

use std::collections::BTreeMap;

use super::labels::{REGION, ZONE};
use super::reader::{Field, Notes};
use super::yaml::Node;
use super::{KubeadmJoin, Overrides, Taint, node, overlay, spec};

/// How a flag relates to the document.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Unstated,
    Same,
    Contradicted,
}

impl Relation {
    fn of<T: PartialEq>(stated: Option<T>, flag: T) -> Self {
        match stated {
            None => Self::Unstated,
            Some(value) if value == flag => Self::Same,
            Some(_) => Self::Contradicted,
        }
    }
}

pub struct Stated<'a> {
    root: &'a Node,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub has_proxy: bool,
    hubs: Option<Vec<String>>,
}

impl<'a> Stated<'a> {
    /// Errors are left for the full reading to report.
    pub fn of(root: &'a Node) -> Self {
        let notes = Notes::default();
        let top = Field::root(root, &notes).part_of_section(&["spec"], &mut Vec::new());
        let blocks =
            top.get("spec").part_of_section(&["kubelet", "node", "overlay"], &mut Vec::new());
        let kubelet = spec::kubelet(&blocks.get("kubelet"));
        let (labels, taints) = node::read(&blocks.get("node"), &kubelet);
        let proxy = root.at(&["spec", "proxy"]);
        let has_proxy = proxy.and_then(|proxy| proxy.get("https").or(proxy.get("http"))).is_some();
        let hubs = root
            .at(&["spec", "overlay", "hub"])
            .map(|_| overlay::read(&blocks.get("overlay")).hubs);
        Self { root, labels, taints, has_proxy, hubs }
    }

    /// The part of `flags` that is in one of the `wanted` relations.
    pub fn select(&self, flags: &Overrides, wanted: &[Relation]) -> Overrides {
        let keeps = |relation| wanted.contains(&relation);
        let label = |key: &str, value: &str| {
            keeps(Relation::of(self.labels.get(key).map(String::as_str), value))
        };
        let mut kept = flags.clone();
        kept.region.take_if(|region| !label(REGION, region));
        kept.zone.take_if(|zone| !label(ZONE, zone));
        kept.labels.retain(|text| match text.split_once('=') {
            Some((key, value)) => label(key, value),
            None => keeps(Relation::Unstated),
        });
        kept.taints.retain(|text| keeps(self.taint(text)));
        let install = self.root.at(&["spec", "nvidia", "install"]).map(Node::boolean);
        kept.install_nvidia &= keeps(Relation::of(install, Some(true)));
        if !keeps(Relation::of(self.hubs.as_ref(), &flags.hubs)) {
            kept.hubs.clear();
        }
        let proxy = if self.has_proxy { Relation::Contradicted } else { Relation::Unstated };
        if !keeps(proxy) {
            kept.proxy = None;
        }
        // Skips add up, so none contradicts another.
        if !keeps(Relation::Unstated) {
            kept.skips.clear();
        }
        kept.manifest.take_if(|location| {
            !keeps(self.text(&["spec", "artifacts"], &["manifest", "bundle"], location))
        });
        kept.image_provider.take_if(|path| {
            !keeps(self.text(&["spec", "kubelet"], &["imageCredentialProvider"], path))
        });
        kept.join = self.select_join(kept.join, keeps);
        kept
    }

    fn select_join(&self, mut join: KubeadmJoin, keeps: impl Fn(Relation) -> bool) -> KubeadmJoin {
        const BOOTSTRAP: [&str; 3] = ["spec", "hybrid", "bootstrapToken"];
        let has = |path: &[&str]| self.root.at(path).is_some();
        if has(&["spec", "hybrid", "ssm"]) || has(&["spec", "hybrid", "iamRolesAnywhere"]) {
            return if keeps(Relation::Contradicted) { join } else { KubeadmJoin::default() };
        }
        join.endpoint.take_if(|endpoint| {
            !keeps(self.text(&["spec", "cluster"], &["apiServerEndpoint"], endpoint))
        });
        join.token.take_if(|token| {
            !keeps(self.text(&BOOTSTRAP, &["token", "tokenFile"], token.expose()))
        });
        join.node_name.take_if(|name| !keeps(self.text(&BOOTSTRAP, &["nodeName"], name)));
        let pins_ca = has(&["spec", "cluster", "certificateAuthority"])
            || has(&["spec", "hybrid", "bootstrapToken", "caCertHashes"]);
        if !keeps(if pins_ca { Relation::Same } else { Relation::Unstated }) {
            join.ca_hashes.clear();
        }
        join
    }

    /// For a setting that `block` may state under any of `keys`.
    fn text(&self, block: &[&str], keys: &[&str], flag: &str) -> Relation {
        let stated = keys.iter().find_map(|key| self.root.at(block)?.at(&[key]));
        Relation::of(stated.map(Node::text), Some(flag))
    }

    fn taint(&self, text: &str) -> Relation {
        let Ok(flag) = Taint::parse(text) else { return Relation::Unstated };
        Relation::of(self.taints.iter().find(|taint| taint.same_slot(&flag)), &flag)
    }
}
