//! Whether a change has made the self-test's results worse.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CLUSTER_DNS, POD_CLUSTER_DNS};
use crate::Problem;
use crate::findings::{Finding, Outcome, Verdict};

/// The verdicts from before a change, by check. Only these checks are held against it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SelfTestBaseline(BTreeMap<String, Verdict>);

impl SelfTestBaseline {
    pub fn of(findings: &[Finding]) -> Self {
        Self(findings.iter().map(|each| (each.check.clone(), each.outcome.verdict())).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For a drain, which may evict the cluster's only DNS server.
    #[must_use]
    pub fn without_cluster_dns(mut self) -> Self {
        self.0.retain(|check, _| ![CLUSTER_DNS, POD_CLUSTER_DNS].contains(&check.as_str()));
        self
    }

    /// For a rollback. A warning may have a cause outside the machine, which no rollback removes.
    #[must_use]
    pub fn tolerating_warnings(mut self) -> Self {
        for verdict in self.0.values_mut().filter(|verdict| **verdict == Verdict::Pass) {
            *verdict = Verdict::Warn;
        }
        self
    }

    /// A check that fails and did not, or warns and had passed.
    pub fn regression(&self, findings: &[Finding]) -> Option<Problem> {
        findings.iter().find_map(|finding| match (&finding.outcome, self.0.get(&finding.check)?) {
            (Outcome::Fail(problem), before) if *before != Verdict::Fail => Some(problem.clone()),
            (Outcome::Warn(problem), Verdict::Pass) => Some(problem.clone()),
            _ => None,
        })
    }

    /// A check that had passed and could not be made, with the reason.
    pub fn skipped<'a>(&self, findings: &'a [Finding]) -> Option<(&'a str, &'a str)> {
        findings.iter().find_map(|finding| match (&finding.outcome, self.0.get(&finding.check)?) {
            (Outcome::Skip(reason), Verdict::Pass) => {
                Some((finding.check.as_str(), reason.as_str()))
            }
            _ => None,
        })
    }
}
