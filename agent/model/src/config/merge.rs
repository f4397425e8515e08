//! Puts one layer of a configuration over another.

use std::collections::BTreeMap;

use super::yaml::{Node, Pair, Value};

pub(super) fn remove(node: &mut Node, path: &[&str]) {
    let (Value::Map(pairs), [key, rest @ ..]) = (&mut node.value, path) else { return };
    let has_key = |pair: &Pair| pair.key.eq_ignore_ascii_case(key);
    pairs.retain(|pair| !(rest.is_empty() && has_key(pair)));
    pairs.iter_mut().filter(|pair| has_key(pair)).for_each(|pair| remove(&mut pair.node, rest));
}

/// Later values win, maps merge, and kubelet's flags, taints, skips and the proxy's exemptions add up.
/// A value of the wrong shape is left for the reader to report.
pub(super) fn merge(base: &mut Node, later: Node, path: &mut Vec<String>) {
    let adds_up = matches!(
        path.join(".").as_str(),
        "spec.kubelet.flags" | "spec.node.taints" | "spec.proxy.noproxy" | "spec.skip"
    );
    // Below these the keys are the user's own, and their case matters.
    let exact = path.len() > 2 && matches!(path[2].as_str(), "config" | "labels");
    if base.is_null() {
        *base = later;
        return;
    }
    match (&mut base.value, later.value) {
        (Value::List(items), Value::List(more)) if adds_up => items.extend(more),
        (Value::Map(pairs), Value::Map(more)) => {
            let name = |pair: &Pair| {
                if exact { pair.key.clone() } else { pair.key.to_ascii_lowercase() }
            };
            // A key that either layer has twice stays twice, for the reader to report.
            let places = pairs.iter().enumerate().rev().map(|(place, pair)| (name(pair), place));
            let mut places = BTreeMap::from_iter(places);
            for pair in more {
                let Some(existing) = places.remove(&name(&pair)).map(|place| &mut pairs[place])
                else {
                    pairs.push(pair);
                    continue;
                };
                if pair.node.text().is_some() {
                    existing.line = pair.line;
                }
                path.push(pair.key.to_ascii_lowercase());
                merge(&mut existing.node, pair.node, path);
                path.pop();
            }
        }
        (_, Value::Map(_) | Value::List(_))
            if later.line == 0 && path.last().is_none_or(|key| key != "cacerthashes") => {}
        (_, value) => {
            let later = Node { line: later.line, value };
            if !later.is_null() {
                *base = later;
            }
        }
    }
}
