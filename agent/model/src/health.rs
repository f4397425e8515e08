//! How a node is doing, as people, scripts and the cluster are told. Every output is made from
//! [`Health::findings`].

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::RepairMode;
pub use crate::findings::{Check, Finding, Findings, Outcome, Verdict};
use crate::ledger::{Goal, Ledger, Operation};
use crate::nvidia::inventory::Gpu;
use crate::plan::Step;
use crate::{Problem, Version};

pub const CONDITION: &str = "NodegraftHealthy";
/// `remove --node` sets this annotation just before it deletes the Node.
pub const RETIRED: &str = "nodegraft.io/retired";

/// The check ID of what differs from the desired state.
pub const DRIFT_CHECK: &str = "drift";
/// The check ID of what a reconcile could not do.
pub const REPAIR_CHECK: &str = "repair";
/// The check ID of whether the daemon's reconciles come to an end.
pub const DAEMON_CHECK: &str = "daemon";
/// The check ID of the Node's readiness.
pub const NODE_CHECK: &str = "node";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Absent,
    Installed,
    Joining,
    Joined,
    Upgrading,
    Removing,
}

impl State {
    pub fn of(ledger: &Ledger) -> Self {
        match (&ledger.operation, ledger.goal) {
            (Some(Operation::Removing(_)), _) => Self::Removing,
            (Some(Operation::Upgrading(_)), _) => Self::Upgrading,
            _ if ledger.has_joined() && ledger.last_known_good.is_some() => Self::Joined,
            (_, Some(Goal::Joined)) => Self::Joining,
            (_, Some(Goal::Installed)) => Self::Installed,
            (_, None) => Self::Absent,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Health {
    pub name: Option<String>,
    pub state: State,
    /// Set by [`Self::judged`].
    pub healthy: bool,
    pub kubernetes: Option<Version>,
    /// `Ready`, `NotReady` or `Missing`.
    pub node: Option<String>,
    pub repair_mode: RepairMode,
    pub paused_until: Option<Timestamp>,
    pub credentials_until: Option<Timestamp>,
    pub gpus: Vec<Gpu>,
    /// `None` where the reconcile has not looked.
    pub needs_reboot: Option<bool>,
    pub repaired: Vec<Step>,
    pub drift: Vec<Step>,
    /// What the reconcile itself could not do.
    pub problems: Vec<Problem>,
    /// What the reconcile itself has to point out.
    pub warnings: Vec<Problem>,
    /// What the health checks have found.
    pub checked: Vec<Finding>,
}

/// What `status` and `repair` print.
#[derive(Debug, Clone, Serialize)]
pub struct NodeStatus {
    pub name: Option<String>,
    pub state: State,
    pub healthy: bool,
    pub kubernetes: Option<Version>,
    pub node: Option<String>,
    pub repair_mode: RepairMode,
    pub paused_until: Option<Timestamp>,
    pub credentials_until: Option<Timestamp>,
    pub gpus: Vec<Gpu>,
    pub repaired: Vec<Step>,
    pub drift: Vec<Step>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

impl Event {
    pub fn new(at: Timestamp, warning: bool, reason: &str, message: &str) -> Self {
        Self { at, warning, reason: reason.into(), message: clipped(message) }
    }
}

/// Cuts a text for the cluster to a length that any object can hold.
pub fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(1000)].to_owned()
}

impl Health {
    pub fn of(ledger: &Ledger) -> Self {
        Self {
            name: ledger.profile.as_ref().map(|profile| profile.node_name.clone()),
            state: State::of(ledger),
            kubernetes: ledger.release.as_ref().map(|release| release.version),
            ..Self::default()
        }
    }

    /// The reconcile's own outcome, and then that of the health checks.
    pub fn findings(&self) -> Findings {
        let mut repair: Vec<_> = self.problems.iter().cloned().map(Outcome::Fail).collect();
        repair.extend(self.warnings.iter().cloned().map(Outcome::Warn));
        if repair.is_empty() {
            repair.push(Outcome::Pass("nothing has failed or is held back".into()));
        }
        let mut drift: Vec<_> = self.drift.iter().cloned().map(Outcome::Drift).collect();
        if drift.is_empty() {
            drift.push(Outcome::Pass("no drift was found".into()));
        }
        let repair = repair.into_iter().map(|outcome| Finding::new(REPAIR_CHECK, outcome));
        let drift = drift.into_iter().map(|outcome| Finding::new(DRIFT_CHECK, outcome));
        repair.chain(drift).chain(self.checked.iter().cloned()).collect()
    }

    #[must_use]
    pub fn judged(self) -> Self {
        Self { healthy: self.findings().is_healthy(), ..self }
    }

    /// The same findings, once a later reconcile of the daemon has crashed or is stuck.
    #[must_use]
    pub fn with_daemon_failure(mut self, problem: Problem) -> Self {
        self.checked.retain(|finding| finding.check != DAEMON_CHECK);
        self.checked.insert(0, Finding::new(DAEMON_CHECK, Outcome::Fail(problem)));
        self.judged()
    }

    /// Whether the daemon removes drift, as opposed to only reporting it.
    pub fn repairs_drift(&self) -> bool {
        self.repair_mode == RepairMode::Auto && self.paused_until.is_none()
    }

    pub fn status(&self) -> NodeStatus {
        let findings = self.findings();
        NodeStatus {
            name: self.name.clone(),
            state: self.state,
            healthy: findings.is_healthy(),
            kubernetes: self.kubernetes,
            node: self.node.clone(),
            repair_mode: self.repair_mode,
            paused_until: self.paused_until,
            credentials_until: self.credentials_until,
            gpus: self.gpus.clone(),
            repaired: self.repaired.clone(),
            drift: findings.drift().cloned().collect(),
            problems: findings.problems().cloned().collect(),
            warnings: findings.warnings().cloned().collect(),
        }
    }

    pub fn condition(&self) -> Condition {
        if self.repair_mode == RepairMode::Disabled {
            return Condition::new("Unknown", "RepairDisabled", "repair.mode is disabled");
        }
        let findings = self.findings();
        if findings.is_healthy() {
            let warnings: Vec<_> = findings.warnings().map(Problem::one_line).collect();
            if warnings.is_empty() {
                return Condition::new("True", "Healthy", "Everything is in place.");
            }
            return Condition::new("True", "Healthy", &warnings.join(" "));
        }
        // Unrepaired drift, such as a stopped kubelet, explains a Node that is not Ready.
        let drift: Vec<_> = findings.drift().map(|step| format!("{step}.")).collect();
        if !drift.is_empty() && findings.failures().all(|(check, _)| check == NODE_CHECK) {
            return Condition::new("False", "Drift", &drift.join(" "));
        }
        let problems: Vec<_> = findings.problems().map(Problem::one_line).collect();
        Condition::new("False", "NeedsAttention", &problems.join(" "))
    }
}

impl Condition {
    fn new(status: &str, reason: &str, message: &str) -> Self {
        Self { status: status.into(), reason: reason.into(), message: clipped(message) }
    }
}
