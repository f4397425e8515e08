//! What a drain may delete, and in which order it evicts.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::workload::{self, Workload};
use crate::{ErrorKind, Problem, Result};

pub const EMPTYDIR_FLAG: &str = "--delete-emptydir-data";
pub const UNMANAGED_FLAG: &str = "--delete-unmanaged-pods";

/// The saved state of a drain.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// The cordon is ours to set and to lift.
    pub cordon: bool,
    pub evict: bool,
    pub timeout: Duration,
    #[serde(default)]
    pub may_delete: Deletions,
    /// The drain has not begun: nothing is cordoned or evicted yet.
    #[serde(default)]
    pub waiting: bool,
    #[serde(default, skip_serializing_if = "OnBlocked::waits")]
    pub on_blocked: OnBlocked,
}

/// What a drain does about a pod that may not be evicted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnBlocked {
    /// A command's drain waits until its timeout. Only disruption budgets hold it.
    #[default]
    Wait,
    /// A NodeGroup's drain also spares pods that ask not to be disrupted. If it cannot begin or
    /// go on, it leaves the turn to another node.
    Yield,
    /// With a termination grace period it begins at once, and deletes the pods that are left so that
    /// they have ended by the deadline.
    Delete { grace_period: Duration, deadline: Timestamp },
}

impl OnBlocked {
    pub fn waits(&self) -> bool {
        *self == Self::Wait
    }

    pub fn grace_period(self) -> Option<Duration> {
        if let Self::Delete { grace_period, .. } = self { Some(grace_period) } else { None }
    }
}

impl Drain {
    pub fn has_cordoned(&self) -> bool {
        self.cordon && !self.waiting
    }
}

/// What the operator has allowed a drain to delete for good.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Deletions {
    pub empty_dir_data: bool,
    pub unmanaged_pods: bool,
}

/// Refuses if evicting these pods would delete something that `allowed` does not cover.
pub fn check_deletions(pods: &[Workload], allowed: Deletions) -> Result<()> {
    let running = || pods.iter().filter(|pod| !pod.terminating);
    let with_data: Vec<_> = running().filter(|pod| pod.has_local_data).collect();
    let unmanaged: Vec<_> = running().filter(|pod| pod.controller.is_none()).collect();

    let mut causes = Vec::new();
    let mut flags = Vec::new();
    if !allowed.empty_dir_data && !with_data.is_empty() {
        let names = workload::names(&with_data);
        causes.push(format!("pods with data in emptyDir or ephemeral volumes: {names}"));
        flags.push(EMPTYDIR_FLAG);
    }
    if !allowed.unmanaged_pods && !unmanaged.is_empty() {
        let names = workload::names(&unmanaged);
        causes.push(format!("pods that no controller would replace: {names}"));
        flags.push(UNMANAGED_FLAG);
    }
    if causes.is_empty() {
        return Ok(());
    }
    Err(Problem::new(
        "the drain would delete pods or data for good",
        causes.join(";\n"),
        format!("Move those pods yourself, or allow it with {}.", flags.join(" and ")),
    )
    .with_kind(ErrorKind::WouldDelete))
}

/// The pods to evict next, of those that are `running`.
///
/// A budget can run out during a drain, which no dry run shows beforehand. So replicas go one at a
/// time, and no controller loses its last pod here until each is down to one.
pub fn next_evictions<'a>(running: &[&'a Workload]) -> Vec<&'a Workload> {
    let mut replicas = BTreeMap::<_, Vec<_>>::new();
    for &pod in running.iter().filter(|pod| pod.controller.is_some()) {
        replicas.entry(&pod.controller).or_default().push(pod);
    }
    let spare: Vec<_> = replicas.values().filter_map(|pods| pods.get(1).copied()).collect();
    if spare.is_empty() { running.to_vec() } else { spare }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(name: &str, controller: Option<&str>) -> Workload {
        Workload {
            namespace: "shop".into(),
            name: name.into(),
            uid: name.into(),
            controller: controller.map(Into::into),
            ..Workload::default()
        }
    }

    #[test]
    fn each_kind_of_loss_needs_its_own_flag() {
        let scratch = Workload { has_local_data: true, ..pod("scratch", Some("a")) };
        let pods = [scratch, pod("bare", None), pod("web", Some("b"))];
        let refusal = |empty_dir_data, unmanaged_pods| {
            let outcome = check_deletions(&pods, Deletions { empty_dir_data, unmanaged_pods });
            let text = outcome.err().map(|problem| problem.one_line()).unwrap_or_default();
            ["shop/scratch", EMPTYDIR_FLAG, "shop/bare", UNMANAGED_FLAG, "shop/web"]
                .map(|word| text.contains(word))
        };
        assert_eq!(refusal(false, false), [true, true, true, true, false]);
        assert_eq!(refusal(true, false), [false, false, true, true, false]);
        assert_eq!(refusal(false, true), [true, true, false, false, false]);
        assert_eq!(refusal(true, true), [false; 5]);
    }

    #[test]
    fn a_pod_that_is_already_being_deleted_is_no_loss() {
        let leaving = Workload { has_local_data: true, terminating: true, ..pod("bare", None) };
        assert_eq!(check_deletions(&[leaving], Deletions::default()), Ok(()));
    }

    #[test]
    fn no_controller_loses_its_last_pod_while_another_has_several() {
        let [db_1, db_2] = ["db-1", "db-2"].map(|name| pod(name, Some("db")));
        let [web_1, web_2, web_3] = ["web-1", "web-2", "web-3"].map(|name| pod(name, Some("web")));
        let [bare_1, bare_2] = ["bare-1", "bare-2"].map(|name| pod(name, None));
        assert_eq!(next_evictions(&[&db_1, &db_2, &web_1, &web_2, &web_3]), [&db_2, &web_2]);
        assert_eq!(next_evictions(&[&db_1, &web_1, &web_3, &bare_1]), [&web_3]);
        let last = [&db_1, &web_1, &bare_1, &bare_2];
        assert_eq!(next_evictions(&last), last);
    }

    #[test]
    fn a_drain_that_was_saved_without_permissions_has_none() {
        let saved = r#"{"cordon": true, "evict": true, "timeout": {"secs": 1, "nanos": 0}}"#;
        let drain: Drain = serde_json::from_str(saved).unwrap();
        assert_eq!(drain.may_delete, Deletions::default());
        assert!(drain.has_cordoned());
    }
}
