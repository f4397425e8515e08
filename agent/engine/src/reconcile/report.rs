//! What a reconcile has done.

use std::collections::BTreeSet;

use model::plan::Change;
use model::resource::Id;
use model::{Problem, Result};

#[derive(Debug, Default)]
pub struct Report {
    /// In the order of the plan.
    pub applied: Vec<Change>,
    /// The changes that are made, and those that turned out not to be needed.
    pub settled: BTreeSet<Id>,
    /// In the order in which they came. What waited for one of these was not tried.
    pub failures: Vec<Failure>,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub id: Id,
    pub problem: Problem,
    /// The feature that the node lacks for it, if it is a node all the same.
    pub optional: Option<&'static str>,
}

impl Report {
    /// Fails with the first failure of something that the node needs.
    pub fn check_required(&self) -> Result<()> {
        match self.failures.iter().find(|failure| failure.optional.is_none()) {
            Some(failure) => Err(failure.problem.clone()),
            None => Ok(()),
        }
    }

    /// Fails with the first failure.
    pub fn check_all(&self) -> Result<()> {
        self.failures.first().map_or(Ok(()), |failure| Err(failure.problem.clone()))
    }
}
