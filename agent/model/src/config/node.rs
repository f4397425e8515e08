//! The `node` block: labels and taints.

use std::collections::BTreeMap;

use super::Kubelet;
use super::labels::{REGION, Taint, ZONE, check_label_key, check_value, labels_of_flag};
use super::reader::Field;
use super::yaml::Value;

/// Gathers labels and taints from kubelet's settings and the `node` block, which wins.
pub fn read(field: &Field<'_>, kubelet: &Kubelet) -> (BTreeMap<String, String>, Vec<Taint>) {
    let section = field.section(&["region", "zone", "labels", "taints"]);
    let flags = kubelet.flags.iter().filter(|flag| flag.name == "node-labels");
    let mut labels: BTreeMap<String, String> =
        flags.filter_map(|flag| labels_of_flag(flag.value.as_deref()?).ok()).flatten().collect();
    for (key, label) in [("region", REGION), ("zone", ZONE)] {
        let value = section.get(key).optional(check_value);
        labels.extend(value.map(|value| (label.to_owned(), value)));
    }
    labels.extend(self::labels(&section.get("labels")));

    let mut taints = kubelet_taints(kubelet);
    taints.extend(section.get("taints").items().iter().filter_map(taint));
    (labels, Taint::last_of_each(&taints))
}

pub fn labels(map: &Field<'_>) -> BTreeMap<String, String> {
    let label = |(key, field): (&str, Field<'_>)| {
        let key = field.accept(check_label_key(key));
        key.zip(field.literal().and_then(|value| field.accept(check_value(value))))
    };
    map.entries().into_iter().filter_map(label).collect()
}

/// The taints that kubelet's own flag or key names, as in a configuration for nodeadm.
pub fn kubelet_taints(kubelet: &Kubelet) -> Vec<Taint> {
    if let Some(flag) = kubelet.flag("register-with-taints") {
        return flag.split(',').filter_map(|taint| Taint::parse(taint.trim()).ok()).collect();
    }
    let configured = kubelet.config.get("registerWithTaints").and_then(|list| list.as_array());
    let taint = |taint: &serde_json::Value| {
        let text = |key: &str| taint[key].as_str().unwrap_or_default();
        Taint::new(text("key"), text("value"), text("effect")).ok()
    };
    configured.into_iter().flatten().filter_map(taint).collect()
}

pub fn taint(field: &Field<'_>) -> Option<Taint> {
    if !matches!(field.node().map(|node| &node.value), Some(Value::Map(_))) {
        return field.required("Write it like dedicated=db:NoSchedule.", Taint::parse);
    }
    let section = field.section(&["key", "value", "effect"]);
    let key = section.get("key").required("Name the taint.", Ok);
    let effect =
        section.get("effect").required("Use NoSchedule, PreferNoSchedule or NoExecute.", Ok);
    field.accept(Taint::new(key?, section.get("value").literal().unwrap_or_default(), effect?))
}
