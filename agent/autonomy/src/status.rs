//! What the service tells the health check `autonomy`.

use std::cell::RefCell;
use std::path::Path;

use artifacts::store;
use model::autonomy::AutonomyStatus;

#[derive(Default)]
pub struct Status(RefCell<AutonomyStatus>);

impl Status {
    pub fn update(&self, change: impl FnOnce(&mut AutonomyStatus)) {
        let mut status = self.0.borrow_mut();
        let before = status.clone();
        change(&mut status);
        if *status == before {
            return;
        }
        if let Some(problem) = &status.problem
            && before.problem.is_none_or(|earlier| earlier.what != problem.what)
        {
            tracing::warn!("{}", problem.one_line());
        }
        let path = Path::new(AutonomyStatus::PATH);
        if let Err(problem) = store::overwrite(path, AutonomyStatus::FORMAT, &*status) {
            tracing::warn!("{}", problem.one_line());
        }
    }
}
