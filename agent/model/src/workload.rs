//! A pod that a drain would evict: neither static, nor a DaemonSet's, nor ended.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

const MAX_NAMED: usize = 20;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Workload {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The UID of the controller that will replace it.
    pub controller: Option<String>,
    pub terminating: bool,
    /// It has a volume that is deleted with it.
    pub has_local_data: bool,
    /// How long it may take to end.
    pub grace_period: Duration,
    /// Until when it asks a NodeGroup not to evict it.
    pub protected_until: Option<Timestamp>,
    pub node_selector: BTreeMap<String, String>,
    /// The terms of its required node affinity. If there are any, one must hold in full.
    pub node_affinity: Vec<Vec<LabelRequirement>>,
}

/// One of a node selector term's `matchExpressions`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LabelRequirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// What the value of `karpenter.sh/do-not-disrupt` means: for good, or for a time from the pod's start.
pub fn protected_until(annotation: &str, started: Option<Timestamp>) -> Option<Timestamp> {
    if annotation == "true" {
        return Some(Timestamp::MAX);
    }
    let length = annotation.parse::<SignedDuration>().ok().filter(SignedDuration::is_positive)?;
    Some(started.and_then(|started| started.checked_add(length).ok()).unwrap_or(Timestamp::MAX))
}

impl Workload {
    pub fn is_protected(&self, now: Timestamp) -> bool {
        self.protected_until.is_some_and(|until| now < until)
    }

    /// Whether kubelet admits the pod on a Node with these labels. It asks again at each start.
    pub fn fits(&self, labels: &BTreeMap<String, String>) -> bool {
        let is_selected =
            self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value));
        let holds = |term: &Vec<LabelRequirement>| term.iter().all(|rule| rule.holds(labels));
        is_selected && (self.node_affinity.is_empty() || self.node_affinity.iter().any(holds))
    }
}

impl LabelRequirement {
    fn holds(&self, labels: &BTreeMap<String, String>) -> bool {
        let actual = labels.get(&self.key);
        let is_listed = actual.is_some_and(|value| self.values.contains(value));
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let numbers = number(actual).zip(number(self.values.first()));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => actual.is_some(),
            "DoesNotExist" => actual.is_none(),
            "Gt" => numbers.is_some_and(|(actual, bound)| actual > bound),
            "Lt" => numbers.is_some_and(|(actual, bound)| actual < bound),
            _ => false,
        }
    }
}

/// A list of pods for a message.
pub fn names(pods: &[impl ToString]) -> String {
    let named: Vec<_> = pods.iter().take(MAX_NAMED).map(ToString::to_string).collect();
    match pods.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(text: &str) -> LabelRequirement {
        let mut words = text.split(' ').map(String::from);
        let key = words.next().unwrap();
        let operator = words.next().unwrap();
        LabelRequirement { key, operator, values: words.collect() }
    }

    fn fits(terms: &[&[&str]]) -> bool {
        let node_affinity = terms.iter().map(|term| term.iter().copied().map(rule).collect());
        let pod = Workload { node_affinity: node_affinity.collect(), ..Workload::default() };
        pod.fits(&[("zone".into(), "a".into()), ("disks".into(), "4".into())].into())
    }

    #[test]
    fn each_operator_means_what_it_means_to_kubernetes() {
        for (text, expected) in [
            ("zone In b a", true),
            ("zone In b", false),
            ("rack In a", false),
            ("zone NotIn a", false),
            ("rack NotIn a", true),
            ("zone Exists", true),
            ("rack Exists", false),
            ("zone DoesNotExist", false),
            ("disks Gt 3", true),
            ("disks Gt 4", false),
            ("disks Lt 5", true),
            ("zone Lt 5", false),
        ] {
            assert_eq!(fits(&[&[text]]), expected, "{text}");
        }
    }

    #[test]
    fn do_not_disrupt_holds_for_good_or_for_a_time_from_the_start() {
        let start = Timestamp::UNIX_EPOCH;
        let later = start + SignedDuration::from_mins(90);
        assert_eq!(protected_until("true", Some(start)), Some(Timestamp::MAX));
        assert_eq!(protected_until("1h30m", Some(start)), Some(later));
        assert_eq!(protected_until("1h30m", None), Some(Timestamp::MAX));
        for other in ["false", "", "-1h", "0s"] {
            assert_eq!(protected_until(other, Some(start)), None, "{other}");
        }
    }

    #[test]
    fn one_term_must_hold_in_full() {
        assert!(fits(&[]));
        assert!(fits(&[&["rack Exists"], &["zone In a", "disks Gt 1"]]));
        assert!(!fits(&[&["rack Exists"], &["zone In a", "disks Gt 9"]]));
    }
}
