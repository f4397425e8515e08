//! What the service tells the health check `autonomy`.

use std::cell::RefCell;
use std::path::Path;

use artifacts::{files, store};
use jiff::Timestamp;
use model::autonomy::AutonomyStatus;
use serde::{Deserialize, Serialize};

/// It exists during an outage, which may outlast a boot.
const OUTAGE: &str = "/var/lib/nodegraft-autonomy/outage.json";
const OUTAGE_FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Outage {
    since: Timestamp,
}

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
        warn_of(store::overwrite(path, AutonomyStatus::FORMAT, &*status));
    }

    pub fn note_outage(&self, since: Timestamp) {
        let path = Path::new(OUTAGE);
        let outage = store::load(path, OUTAGE_FORMAT).unwrap_or_default().unwrap_or_else(|| {
            let new = Outage { since };
            warn_of(store::overwrite(path, OUTAGE_FORMAT, &new));
            new
        });
        self.update(|status| status.offline_since = Some(outage.since));
    }

    pub fn note_return(&self) {
        warn_of(files::remove(Path::new(OUTAGE)));
        self.update(|status| {
            status.offline_since = None;
            status.problem = None;
        });
    }
}

fn warn_of(outcome: model::Result<()>) {
    if let Err(problem) = outcome {
        tracing::warn!("{}", problem.one_line());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Outage>("1/autonomy-outage.json");
    }
}
