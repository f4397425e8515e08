//! The one list of what is right and wrong with a node.

mod check;

use serde::{Deserialize, Serialize};

pub use self::check::{Check, Verdict};
use crate::Problem;
use crate::step::Step;

/// The release before this one reads its successor's findings to judge an upgrade, so the serialized
/// form may only gain fields.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The check's ID, which is its name in `debug`. A check may have several findings.
    pub check: String,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// With the reason why the check does not apply.
    Skip(String),
    /// With what was seen.
    Pass(String),
    /// The node can live with it.
    Warn(Problem),
    Fail(Problem),
    Drift(Step),
}

impl Outcome {
    pub fn pass(detail: impl Into<String>) -> Self {
        Self::Pass(detail.into())
    }

    pub fn skip(reason: impl Into<String>) -> Self {
        Self::Skip(reason.into())
    }

    /// A pass with what was seen, or a failure.
    pub fn of(result: Result<String, Problem>) -> Self {
        result.map_or_else(Self::Fail, Self::Pass)
    }

    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Skip(_) => Verdict::Skip,
            Self::Pass(_) => Verdict::Pass,
            Self::Warn(_) => Verdict::Warn,
            Self::Fail(_) | Self::Drift(_) => Verdict::Fail,
        }
    }

    /// What was seen, without the fix.
    pub fn detail(&self) -> String {
        match self {
            Self::Skip(detail) | Self::Pass(detail) => detail.clone(),
            Self::Warn(problem) | Self::Fail(problem) => {
                format!("{}: {}", problem.what, problem.cause)
            }
            Self::Drift(step) => step.to_string(),
        }
    }

    fn fix(&self) -> Option<String> {
        match self {
            Self::Skip(_) | Self::Pass(_) => None,
            Self::Warn(problem) | Self::Fail(problem) => Some(problem.fix.clone()),
            Self::Drift(_) => Some("Run `nodegraft repair`.".into()),
        }
    }
}

impl Finding {
    pub fn new(check: &str, outcome: Outcome) -> Self {
        Self { check: check.into(), outcome }
    }

    /// Whether both are from one check, and for drift, about one resource. Their text is not compared,
    /// since releases word it differently.
    fn has_same_subject(&self, other: &Self) -> bool {
        match (&self.outcome, &other.outcome) {
            (Outcome::Drift(own), Outcome::Drift(theirs)) => {
                own.kind == theirs.kind && own.name == theirs.name
            }
            _ => self.check == other.check,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings(Vec<Finding>);

impl FromIterator<Finding> for Findings {
    fn from_iter<I: IntoIterator<Item = Finding>>(findings: I) -> Self {
        Self(findings.into_iter().collect())
    }
}

impl Findings {
    pub fn iter(&self) -> impl Iterator<Item = &Finding> {
        self.0.iter()
    }

    /// A warning does not count.
    pub fn is_healthy(&self) -> bool {
        self.iter().all(|finding| finding.outcome.verdict() != Verdict::Fail)
    }

    /// Each problem, with its check's ID.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &Problem)> {
        self.iter().filter_map(|finding| match &finding.outcome {
            Outcome::Fail(problem) => Some((finding.check.as_str(), problem)),
            _ => None,
        })
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        self.failures().map(|(_, problem)| problem)
    }

    pub fn problem_of(&self, check: &str) -> Option<&Problem> {
        self.failures().find(|(id, _)| *id == check).map(|(_, problem)| problem)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Problem> {
        self.iter().filter_map(|finding| match &finding.outcome {
            Outcome::Warn(problem) => Some(problem),
            _ => None,
        })
    }

    pub fn drift(&self) -> impl Iterator<Item = &Step> {
        self.iter().filter_map(|finding| match &finding.outcome {
            Outcome::Drift(step) => Some(step),
            _ => None,
        })
    }

    /// systemd's status text. `upgrade --agent` of nodegraft 0.1 keeps a new binary only if this is
    /// `Healthy`, or the very text of a problem or of drift that it has seen itself.
    pub fn summary(&self) -> String {
        let problem = self.problems().next().map(|problem| problem.what.clone());
        let drift = || self.drift().next().map(Step::to_string);
        problem.or_else(drift).unwrap_or_else(|| "Healthy".into())
    }

    /// The line of `debug` for a check, made of its worst findings. `None` if it has not run.
    pub fn line_of(&self, check: &'static str) -> Option<Check> {
        let own = self.iter().filter(|finding| finding.check == check);
        let mut outcomes: Vec<_> = own.map(|finding| &finding.outcome).collect();
        let result = outcomes.iter().map(|outcome| outcome.verdict()).max()?;
        outcomes.retain(|outcome| outcome.verdict() == result);
        let mut details: Vec<_> = outcomes.iter().map(|outcome| outcome.detail()).collect();
        details.dedup();
        let mut fixes: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.fix()).collect();
        fixes.dedup();
        let fix = if fixes.is_empty() { None } else { Some(fixes.join(" ")) };
        Some(Check { name: check.into(), result, detail: details.join("; "), fix })
    }

    /// The warnings and failures of each subject that has more of them, or worse ones, than in any of
    /// the `baselines`. A check that no baseline has run has nothing to be compared with.
    pub fn regressions<'a>(&'a self, baselines: &[Self]) -> Vec<&'a Finding> {
        let count = |findings: &Self, subject: &Finding| {
            let alike = findings.iter().filter(|other| other.has_same_subject(subject));
            alike.filter(|other| other.outcome.verdict() >= subject.outcome.verdict()).count()
        };
        let is_worse = |finding: &&Finding| {
            let mut earlier = baselines.iter().flat_map(Self::iter);
            finding.outcome.verdict() >= Verdict::Warn
                && earlier.any(|other| other.check == finding.check)
                && baselines.iter().all(|baseline| count(self, finding) > count(baseline, finding))
        };
        self.iter().filter(is_worse).collect()
    }
}
