//! What unattended repair may do: how often, and which edits it leaves for a drain.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::health::Event;
use crate::resource::Id;
use crate::runtime::config_file;
use crate::{Digest, Problem, Result};

const FREE_REPAIRS: u32 = 3;
const FIRST_WAIT: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(1);
/// A thing that stays in place for this long, once it could be repaired again, starts over.
const CALM: SignedDuration = SignedDuration::from_mins(10);
const MAX_UNSENT: usize = 100;

/// What the reconciles since the boot have done.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    streaks: BTreeMap<Id, Streak>,
    /// Repairs by kind.
    pub totals: BTreeMap<String, u64>,
    /// What the last reconcile could not do, and why.
    pub failures: BTreeMap<Id, Problem>,
    /// An edit that was tried and taken back, by its digest.
    pub rejected: Option<(Digest, Problem)>,
    /// When each standing problem last became an Event.
    pub announced: BTreeMap<String, Timestamp>,
    pub unsent: Vec<Event>,
    /// When EKS was last asked for the cluster's CA.
    pub described: Option<Timestamp>,
    /// It has named a new one, which repair was not free to take up.
    #[serde(default, rename = "authority_is_pending")]
    pub ca_is_pending: bool,
    /// When the cluster last gave no new client certificate, and why.
    #[serde(default)]
    pub unrenewed: Option<(Timestamp, Problem)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Streak {
    count: u32,
    last: Timestamp,
}

impl Streak {
    fn next(self) -> Timestamp {
        let doublings = self.count.checked_sub(FREE_REPAIRS);
        let wait =
            doublings.map(|doublings| LONGEST_WAIT.min(FIRST_WAIT * (1 << doublings.min(8))));
        self.last + wait.unwrap_or_default()
    }

    /// One from the future means that the clock was set back.
    fn lasts(self, now: Timestamp) -> bool {
        (self.last..self.next() + CALM).contains(&now)
    }
}

impl History {
    pub fn count(&mut self, id: &Id, now: Timestamp) {
        self.streaks.retain(|_, streak| streak.lasts(now));
        let count = self.streaks.get(id).map_or(1, |streak| streak.count + 1);
        self.streaks.insert(id.clone(), Streak { count, last: now });
    }

    pub fn start_over(&mut self) {
        self.streaks.clear();
        self.rejected = None;
        self.unrenewed = None;
    }

    /// Refuses to repair a thing that keeps coming undone.
    pub fn allows(&self, id: &Id, now: Timestamp) -> Result<()> {
        let waiting = |streak: &&Streak| streak.lasts(now) && now < streak.next();
        let Some(streak) = self.streaks.get(id).filter(waiting) else { return Ok(()) };
        Err(Problem::new(
            format!("the repair of {id} keeps recurring"),
            format!(
                "it was repaired {} times in a row, so nodegraft backs off until {:.0}",
                streak.count,
                streak.next()
            ),
            "Find what undoes it, such as a configuration tool or a crash in its log. Then run `nodegraft repair`.",
        ))
    }

    pub fn queue(&mut self, event: Event) {
        self.unsent.push(event);
        self.unsent.drain(..self.unsent.len().saturating_sub(MAX_UNSENT));
    }
}

/// kubelet's settings that it cannot change under running pods: flag, key and default.
const KUBELET_FOUNDATIONS: [(&str, &str, &str); 7] = [
    ("cgroup-driver", "cgroupDriver", "systemd"),
    ("cgroup-root", "cgroupRoot", "/"),
    ("root-dir", "--root-dir", "/var/lib/kubelet"),
    ("node-ip", "--node-ip", ""),
    ("cpu-manager-policy", "cpuManagerPolicy", "none"),
    ("memory-manager-policy", "memoryManagerPolicy", "None"),
    ("topology-manager-policy", "topologyManagerPolicy", "none"),
];

/// The configuration and the host's containerd fragments.
pub type Input<'a> = (&'a Config, &'a [(String, String)]);

/// Refuses an edit that running pods would not survive.
pub fn check_edit(before: Input<'_>, after: Input<'_>) -> Result<()> {
    crate::checks::keeps_network(Some(!before.0.hubs.is_empty()), after.0)?;
    let foundations = |(config, fragments): Input<'_>| {
        let kubelet = KUBELET_FOUNDATIONS.map(|(flag, key, default)| {
            (key, config.kubelet.setting(flag, key).filter(|value| value != default))
        });
        let containerd = config_file::disruptive_settings(&config.containerd.config, fragments);
        kubelet.into_iter().chain(containerd).collect::<Vec<_>>()
    };
    let pairs = foundations(before).into_iter().zip(foundations(after));
    let changed: Vec<_> = pairs.filter(|(old, new)| old != new).map(|((key, _), _)| key).collect();
    if changed.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        "an edit of the settings needs a drain",
        format!("it changes {}, which running pods would not survive", changed.join(", ")),
        "Drain the node, then run `nodegraft init`. Until then the last good settings hold.",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(number: i64) -> Timestamp {
        Timestamp::from_second(number * 60).unwrap()
    }

    #[test]
    fn a_recurring_repair_waits_ever_longer_up_to_an_hour() {
        let id = Id::file("/a");
        let mut history = History::default();
        let mut repaired = Vec::new();
        for now in 0..250 {
            if history.allows(&id, minute(now)).is_ok() {
                history.count(&id, minute(now));
                repaired.push(now);
            }
        }
        assert_eq!(repaired, [0, 1, 2, 3, 5, 9, 17, 33, 65, 125, 185, 245]);
        assert!(history.allows(&Id::file("/b"), minute(246)).is_ok());
    }

    #[test]
    fn calm_or_a_clock_set_back_starts_over() {
        let id = Id::file("/a");
        let mut history = History::default();
        (0..3).for_each(|_| history.count(&id, minute(100)));
        assert!(history.allows(&id, minute(100)).is_err());
        assert!(history.allows(&id, minute(99)).is_ok());
        history.count(&id, minute(112));
        assert!(history.allows(&id, minute(112)).is_ok());
    }
}
