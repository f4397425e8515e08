//! The pods that there is something to do about, and what. All others are forgotten at once.

use std::collections::BTreeMap;
use std::time::Duration;

use cluster::holding::{ApiPod, Pod, Terms};
use jiff::Timestamp;
use netpol::Name;
use tokio::time::Instant;

use super::nodes::Nodes;

/// For Kubernetes to see the endless toleration, and stop its timer.
const TIMER_STOP: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(5);
/// However old the taint, the neighbours look for a machine for as long as its pod would have
/// stayed, within these bounds. It may only be rebooting.
const SHORTEST_SILENCE: Duration = Duration::from_secs(15);
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

pub enum Action {
    Patch(Terms),
    Evict,
}

struct Entry {
    pod: Pod,
    not_before: Instant,
}

#[derive(Default)]
pub struct Pods {
    entries: BTreeMap<Name, Entry>,
    /// The machines that have been found silent since their taint, with for how long they are now.
    pub silences: BTreeMap<String, Duration>,
}

impl Pods {
    pub fn observe(&mut self, object: ApiPod, nodes: &Nodes) {
        let name = Name::of(&object.metadata);
        match Pod::of(object).filter(|pod| matters(pod, nodes, &self.silences)) {
            Some(pod) => {
                let earlier = self.entries.get(&name);
                let not_before = match earlier.filter(|it| is_endless(&it.pod) == is_endless(&pod))
                {
                    Some(earlier) => earlier.not_before,
                    None if is_endless(&pod) => Instant::now() + TIMER_STOP,
                    None => Instant::now(),
                };
                self.entries.insert(name, Entry { pod, not_before });
            }
            None => self.forget(&name),
        }
    }

    pub fn forget(&mut self, name: &Name) {
        self.entries.remove(name);
    }

    pub fn forget_all(&mut self) {
        self.entries.clear();
    }

    pub fn postpone(&mut self, name: &Name) {
        if let Some(entry) = self.entries.get_mut(name) {
            entry.not_before = Instant::now() + RETRY;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_any_on(&self, node: &str) -> bool {
        self.entries.values().any(|entry| entry.pod.node == node)
    }

    pub fn due(&mut self, nodes: &Nodes, limit: usize) -> Vec<(Name, Pod, Action)> {
        self.entries.retain(|_, entry| matters(&entry.pod, nodes, &self.silences));
        let ready = self.entries.iter().filter(|(_, entry)| entry.not_before <= Instant::now());
        let with_action = ready.filter_map(|(name, Entry { pod, .. })| {
            let action = if self.is_overdue(pod, nodes) == Some(true) {
                Action::Evict
            } else {
                Action::Patch(next_terms(pod, nodes)?)
            };
            Some((name.clone(), pod.clone(), action))
        });
        with_action.take(limit).collect()
    }

    fn is_overdue(&self, pod: &Pod, nodes: &Nodes) -> Option<bool> {
        let (stay, silence) = (pod.usual_stay()?, *self.silences.get(&pod.node)?);
        let tainted = nodes.by_name.get(&pod.node)?.unreachable_since?.max(pod.created);
        let stayed = Duration::try_from(Timestamp::now().duration_since(tainted)).ok()?;
        Some(stayed >= stay && silence >= stay.clamp(SHORTEST_SILENCE, LONGEST_SILENCE))
    }
}

fn matters(pod: &Pod, nodes: &Nodes, silences: &BTreeMap<String, Duration>) -> bool {
    next_terms(pod, nodes).is_some()
        || (silences.contains_key(&pod.node) && pod.usual_stay().is_some())
}

fn next_terms(pod: &Pod, nodes: &Nodes) -> Option<Terms> {
    let terms = pod.terms(nodes.hold_of(&pod.node));
    if pod.has(&terms) {
        return None;
    }
    let is_tainted = nodes.by_name.get(&pod.node).is_some_and(|node| node.is_tainted);
    let stops_timer = is_tainted && terms.is_hold() && !is_endless(pod);
    Some(if stops_timer { pod.endless_terms() } else { terms })
}

fn is_endless(pod: &Pod) -> bool {
    pod.has(&pod.endless_terms())
}
