//! How a node is doing, as people, scripts and the cluster are told.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::config::RepairMode;
use crate::ledger::{Goal, Ledger, Operation};
use crate::nvidia::inventory::Gpu;
use crate::plan::Step;
use crate::{Problem, Version};

pub const CONDITION: &str = "NodegraftHealthy";
/// `remove --node` sets this annotation just before it deletes the Node.
pub const RETIRED: &str = "nodegraft.io/retired";
/// The service's status when it has no complaint.
pub const NO_COMPLAINT: &str = "Healthy";
/// And when a round has crashed.
pub const ROUND_FAILED: &str = "a round of the service has failed";
const CERTIFICATE_NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);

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
    pub healthy: bool,
    pub kubernetes: Option<Version>,
    /// `Ready`, `NotReady` or `Missing`.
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

fn clipped(text: &str) -> String {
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

    #[must_use]
    pub fn judged(self) -> Self {
        Self { healthy: self.drift.is_empty() && self.problems.is_empty(), ..self }
    }

    pub fn condition(&self) -> Condition {
        let told = |problems: &[Problem]| problems.iter().map(Problem::one_line).collect();
        let (status, reason, lines): (_, _, Vec<String>) = match () {
            () if self.repair_mode == RepairMode::Disabled => {
                ("Unknown", "RepairDisabled", vec!["repair.mode is disabled".into()])
            }
            () if !self.problems.is_empty() => ("False", "NeedsAttention", told(&self.problems)),
            () if !self.drift.is_empty() => {
                ("False", "Drift", self.drift.iter().map(|step| format!("{step}.")).collect())
            }
            () if !self.warnings.is_empty() => ("True", "Healthy", told(&self.warnings)),
            () => ("True", "Healthy", vec!["Everything is in place.".into()]),
        };
        Condition {
            status: status.into(),
            reason: reason.into(),
            message: clipped(&lines.join(" ")),
        }
    }
}

/// The notice for a certificate that only its owner can replace, once its end is near.
pub fn expiring(path: &str, until: Timestamp, now: Timestamp) -> Option<Problem> {
    (until.duration_since(now) < CERTIFICATE_NOTICE).then(|| {
        Problem::new(
            format!("the certificate {path} expires at {until}"),
            "nodegraft cannot renew it, and without it the node gets no AWS credentials",
            "Get a new certificate from your CA, and put it and its key in place of the old ones.",
        )
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Warn,
    Fail,
    Skip,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One line of `debug`.
#[derive(Debug, Clone, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub result: Verdict,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    /// A pass with what was seen, or a failure.
    pub fn new(name: &'static str, outcome: Result<String, Problem>) -> Self {
        match outcome {
            Ok(detail) => Self { name, result: Verdict::Pass, detail, fix: None },
            Err(Problem { what, cause, fix, .. }) => Self {
                name,
                result: Verdict::Fail,
                detail: format!("{what}: {cause}"),
                fix: Some(fix),
            },
        }
    }

    /// Like [`Self::new`], for what a node can live with.
    pub fn advisory(name: &'static str, outcome: Result<String, Problem>) -> Self {
        let result = if outcome.is_ok() { Verdict::Pass } else { Verdict::Warn };
        Self { result, ..Self::new(name, outcome) }
    }

    pub fn skipped(name: &'static str, why: &str) -> Self {
        Self { name, result: Verdict::Skip, detail: why.into(), fix: None }
    }
}
