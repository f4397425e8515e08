//! `repair --pause`, which outlasts a reboot.

use std::time::Duration;

use artifacts::{files, store};
use jiff::Timestamp;
use model::{Problem, Result, paths};
use serde::{Deserialize, Serialize};

use super::dir::StateDir;

pub const PAUSE: &str = "/var/lib/nodegraft/pause.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Pause {
    until: Timestamp,
}

impl StateDir {
    pub fn paused_until(&self, now: Timestamp) -> Option<Timestamp> {
        let Pause { until } = store::load(&self.path(PAUSE), FORMAT).ok()??;
        (until > now).then_some(until)
    }

    /// Returns once a reconcile that is under way has ended.
    pub async fn pause(&self, now: Timestamp, length: Duration) -> Result<Timestamp> {
        let end = i64::try_from(length.as_secs())
            .ok()
            .and_then(|seconds| now.as_second().checked_add(seconds)?.checked_add(1));
        let until = end.and_then(|end| Timestamp::from_second(end).ok()).ok_or_else(|| {
            Problem::new(
                "cannot pause for that long",
                "it would end after the year 9999",
                "Set spec.repair.mode instead.",
            )
        })?;
        let _lock = self.lock(paths::CONVERGE_LOCK, "nodegraft repair").await?;
        files::make_directory(&self.path(paths::STATE_DIR), 0o700)?;
        store::save(&self.path(PAUSE), FORMAT, &Pause { until })?;
        Ok(until)
    }

    pub fn end_pause(&self) -> Result<()> {
        files::remove(&self.path(PAUSE))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Pause>("1/pause.json");
    }
}
