//! What one part of the self-test has found.

use model::health::{Finding, Outcome, Verdict};
use model::self_test::Part;

pub struct PartResult {
    pub part: Part,
    /// In the order of [`Part::checks`].
    pub outcomes: Vec<Outcome>,
    /// Something that it needs is still starting.
    pub is_put_off: bool,
}

impl PartResult {
    pub fn skipped(part: Part, reason: &str) -> Self {
        Self { part, outcomes: vec![Outcome::skip(reason); part.checks().len()], is_put_off: false }
    }

    pub fn put_off(part: Part, reason: &str) -> Self {
        Self { is_put_off: true, ..Self::skipped(part, reason) }
    }

    pub fn findings(&self) -> impl Iterator<Item = Finding> {
        let checks = self.part.checks().iter().zip(&self.outcomes);
        checks.map(|(check, outcome)| Finding::new(check, outcome.clone()))
    }

    pub fn is_settled(&self) -> bool {
        !self.is_put_off && self.outcomes.iter().all(|outcome| outcome.verdict() != Verdict::Fail)
    }
}
