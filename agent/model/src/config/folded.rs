//! Recovers the flags from a text that has them merged in and has no separate record of them.
//! `nodegraft cloud-init` writes such a text.
//!
//! It has the layout of [`rewrite`], apart from comments added since, with each flag's value in
//! quotes. A value that its author had quoted is taken for a flag too, which errs toward keeping it.

use super::yaml::{Node, Value};
use super::{Overrides, document, merge, rewrite};
use crate::Secret;
use crate::proxy::Proxy;
use crate::skips::Skip;

/// The text without its flags, and the flags. `None` if it has no flags.
pub fn unfold(text: &str) -> Option<(String, Overrides)> {
    let (mut root, others) = document::trees(text.as_bytes())?;
    let written = |root: &Node| rewrite::documents([root].into_iter().chain(&others));
    if !has_layout(text, &written(&root)) {
        return None;
    }
    let spec = root.at_mut(&["spec"])?;
    let labels = take_entries(spec, &["node", "labels"], |_, value| is_quoted(value));
    let skips = take_items(spec, &["skip"]);
    let is_install = |key: &str, value: &Node| key == "install" && value.boolean() == Some(true);
    let flags = Overrides {
        region: take_value(spec, "node", "region"),
        zone: take_value(spec, "node", "zone"),
        labels: labels.iter().map(|(key, value)| format!("{key}={value}")).collect(),
        taints: take_items(spec, &["node", "taints"]),
        install_nvidia: !take_entries(spec, &["nvidia"], is_install).is_empty(),
        hubs: take_hubs(spec),
        proxy: take_proxy(spec),
        skips: skips.iter().filter_map(|name| Skip::parse(name)).collect(),
        manifest: take_value(spec, "artifacts", "manifest"),
        image_provider: take_value(spec, "kubelet", "imageCredentialProvider"),
        ..Overrides::default()
    };
    if flags.is_empty() { None } else { Some((written(&root), flags)) }
}

fn has_layout(text: &str, written: &str) -> bool {
    let content = |text: &str| -> Vec<String> {
        let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim_end());
        lines.filter(|line| !line.is_empty()).map(str::to_owned).collect()
    };
    content(text) == content(written)
}

fn is_quoted(node: &Node) -> bool {
    matches!(node.value, Value::Scalar { plain: false, .. })
}

/// The flags give the whole list.
fn take_hubs(spec: &mut Node) -> Vec<String> {
    let Some(Value::List(items)) = spec.at(&["overlay", "hub"]).map(|hub| &hub.value) else {
        return Vec::new();
    };
    if !items.iter().all(is_quoted) {
        return Vec::new();
    }
    let hubs = take_items(spec, &["overlay", "hub"]);
    let has_more = ["port", "portMapping", "portProbing"]
        .iter()
        .any(|key| spec.at(&["overlay", key]).is_some());
    merge::remove(spec, if has_more { &["overlay", "hub"] } else { &["overlay"] });
    hubs
}

/// The variables always give both URLs.
fn take_proxy(spec: &mut Node) -> Option<Proxy> {
    if !["https", "http"].iter().all(|key| spec.at(&["proxy", key]).is_some_and(is_quoted)) {
        return None;
    }
    Some(Proxy {
        https: take_value(spec, "proxy", "https").map(Secret::new),
        http: take_value(spec, "proxy", "http").map(Secret::new),
        no_proxy: take_items(spec, &["proxy", "noProxy"]),
        ca_file: None,
    })
}

fn take_value(spec: &mut Node, block: &str, wanted: &str) -> Option<String> {
    let mut taken = take_entries(spec, &[block], |key, value| key == wanted && is_quoted(value));
    taken.pop().map(|(_, value)| value)
}

fn take_entries(
    spec: &mut Node,
    path: &[&str],
    is_flag: impl Fn(&str, &Node) -> bool,
) -> Vec<(String, String)> {
    let Some(Node { value: Value::Map(pairs), .. }) = spec.at_mut(path) else { return Vec::new() };
    let taken = pairs.extract_if(.., |pair| is_flag(&pair.key, &pair.node));
    taken.filter_map(|pair| Some((pair.key, pair.node.text()?.to_owned()))).collect()
}

fn take_items(spec: &mut Node, path: &[&str]) -> Vec<String> {
    let Some(Node { value: Value::List(items), .. }) = spec.at_mut(path) else { return Vec::new() };
    let taken = items.extract_if(.., |item| is_quoted(item));
    taken.filter_map(|item| item.text().map(str::to_owned)).collect()
}
