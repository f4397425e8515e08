//! Logs a failure that persists only once.

use model::{Problem, Result};

#[derive(Default)]
pub struct FailureLog {
    last: Option<Problem>,
}

impl FailureLog {
    pub fn last(&self) -> Option<&Problem> {
        self.last.as_ref()
    }

    /// Warns of a failure unless the last outcome was the very same.
    pub fn report(&mut self, outcome: Result<()>) {
        let problem = outcome.err();
        if let Some(new) = &problem
            && problem != self.last
        {
            tracing::warn!("{}", new.one_line());
        }
        self.last = problem;
    }

    /// Warns only of the first in a series of failures, however they differ.
    pub fn report_first(&mut self, outcome: Result<()>) {
        if outcome.is_ok() || self.last.is_none() {
            self.report(outcome);
        }
    }
}
