//! How a run of `setup` deals with its user.

use model::{Problem, Result};

use crate::frontend::{Frontend, confirm};

pub struct Run<'a> {
    pub frontend: &'a dyn Frontend,
    pub yes: bool,
    pub dry_run: bool,
    pub checks_permissions: bool,
}

impl Run<'_> {
    /// Called once the plan is shown. Gives false for a dry run, and fails if the user says no.
    pub(crate) async fn may_go_ahead(&self, has_changes: bool) -> Result<bool> {
        if self.dry_run {
            return Ok(false);
        }
        if self.yes || !has_changes || confirm(self.frontend, "Go ahead?").await? {
            return Ok(true);
        }
        let fix = "`nodegraft setup --help` lists the flags that change the plan.";
        Err(Problem::new("nothing has been changed", "the answer was not yes", fix))
    }
}
