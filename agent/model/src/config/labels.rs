//! The rules that kubelet and the API server apply to labels and taints.

use std::collections::BTreeSet;
use std::fmt;

use super::placeholders;
use crate::diagnostic::FieldError;
use crate::names::is_dns_name;

pub const REGION: &str = "topology.kubernetes.io/region";
pub const ZONE: &str = "topology.kubernetes.io/zone";

/// The labels under Kubernetes' own domains that a node may give itself.
const SELF_SET: [&str; 10] = [
    REGION,
    ZONE,
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
];

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Taint {
    pub(crate) fn new(key: &str, value: &str, effect: &str) -> Result<Self, FieldError> {
        check_key(key)?;
        check_value(value)?;
        if !EFFECTS.contains(&effect) {
            let fix = "Use NoSchedule, PreferNoSchedule or NoExecute.";
            return Err(FieldError::new(format!("{effect:?} is not a taint effect"), fix));
        }
        Ok(Self { key: key.into(), value: value.into(), effect: effect.into() })
    }

    pub(crate) fn parse(text: &str) -> Result<Self, FieldError> {
        let (pair, effect) = text.rsplit_once(':').ok_or_else(|| {
            FieldError::new(
                format!("{text:?} has no effect"),
                "Write it like dedicated=db:NoSchedule.",
            )
        })?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Self::new(key, value, effect)
    }

    /// A Node holds one taint for each key and effect.
    fn slot(&self) -> (&str, &str) {
        (&self.key, &self.effect)
    }

    pub fn same_slot(&self, other: &Self) -> bool {
        self.slot() == other.slot()
    }

    /// Those of `taints` whose key and effect none of `taken` has.
    pub fn not_among<'a>(taints: &'a [Self], taken: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        let slots = BTreeSet::from_iter(taken.iter().map(Self::slot));
        taints.iter().filter(move |taint| !slots.contains(&taint.slot()))
    }

    /// Of those with one key and effect, the last stays.
    pub(super) fn last_of_each(taints: &[Self]) -> Vec<Self> {
        let mut slots = BTreeSet::new();
        let last = taints.iter().rev().filter(|taint| slots.insert(taint.slot()));
        let mut kept = Vec::from_iter(last.cloned());
        kept.reverse();
        kept
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

pub fn labels_of_flag(list: &str) -> Result<Vec<(String, String)>, FieldError> {
    let label = |label: &str| {
        let (key, value) = label.split_once('=').ok_or_else(|| {
            FieldError::new(format!("the label {label:?} has no \"=\""), "Write it as key=value.")
        })?;
        Ok((check_label_key(key.trim())?, check_value(value.trim())?))
    };
    list.split(',').filter(|label| !label.is_empty()).map(label).collect()
}

fn is_name(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || "-_.".contains(c))
}

const NAME_RULE: &str =
    "up to 63 letters, digits, \"-\", \"_\" and \".\", with a letter or digit at each end";

fn check_key(key: &str) -> Result<(), FieldError> {
    placeholders::check(key)?;
    let valid = match key.split_once('/') {
        Some((prefix, name)) => is_dns_name(prefix) && is_name(name),
        None => is_name(key),
    };
    if !valid {
        let fix = format!("Use {NAME_RULE}, after an optional prefix such as example.com/.");
        return Err(FieldError::new(format!("{key:?} is not a valid key"), fix));
    }
    Ok(())
}

pub fn check_value(value: &str) -> Result<String, FieldError> {
    placeholders::check(value)?;
    if !value.is_empty() && !is_name(value) {
        let cause = format!("{value:?} is not a valid value");
        return Err(FieldError::new(cause, format!("Use {NAME_RULE}.")));
    }
    Ok(value.to_owned())
}

pub fn check_label_key(key: &str) -> Result<String, FieldError> {
    check_key(key)?;
    let prefix = key.split_once('/').map_or("", |(prefix, _)| prefix);
    let under = |domain: &str| prefix == domain || prefix.ends_with(&format!(".{domain}"));
    let reserved = under("kubernetes.io") || under("k8s.io");
    let allowed =
        under("kubelet.kubernetes.io") || under("node.kubernetes.io") || SELF_SET.contains(&key);
    if reserved && !allowed {
        return Err(FieldError::new(
            format!("a node may not give itself the label {key}, and its registration would fail"),
            "Remove it, and set it with `kubectl label node` after the join.",
        ));
    }
    Ok(key.to_owned())
}
