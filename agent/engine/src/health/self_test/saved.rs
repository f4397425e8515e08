//! What the self-test has found since the boot, and when. The daemon watches the findings, so the
//! times have a file of their own.

use std::path::Path;

use artifacts::store;
use model::Result;
use model::health::{Finding, Outcome};
use model::self_test::Schedule;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const FINDINGS_PATH: &str = "/run/nodegraft/self-test.json";
const SCHEDULE_PATH: &str = "/run/nodegraft/self-test-schedule.json";
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    findings: Vec<Finding>,
}

fn load<T: DeserializeOwned + Default>(path: &str) -> T {
    store::load(Path::new(path), FORMAT).ok().flatten().unwrap_or_default()
}

pub fn findings() -> Vec<Finding> {
    load::<Saved>(FINDINGS_PATH).findings
}

/// Replaces the findings of the same checks. A cause may quote a number that grows with each run, and
/// each write wakes the daemon, so a failure that stands keeps its words.
pub fn save_findings(new: &[Finding]) -> Result<()> {
    let mut findings = findings();
    let is_known = |new: &Finding| {
        findings.iter().any(|old| match (&old.outcome, &new.outcome) {
            (Outcome::Fail(before), Outcome::Fail(now)) => {
                old.check == new.check && before.what == now.what && before.fix == now.fix
            }
            _ => old == new,
        })
    };
    if new.iter().all(is_known) {
        return Ok(());
    }
    findings.retain(|old| !new.iter().any(|finding| finding.check == old.check));
    findings.extend_from_slice(new);
    store::overwrite(Path::new(FINDINGS_PATH), FORMAT, &Saved { findings })
}

pub fn schedule() -> Schedule {
    load(SCHEDULE_PATH)
}

pub fn save_schedule(schedule: &Schedule) -> Result<()> {
    store::overwrite(Path::new(SCHEDULE_PATH), FORMAT, schedule)
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_another_release_has_written_is_read_whole() {
        test_support::formats::assert_kept::<super::Saved>("2/run-self-test.json");
        test_support::formats::assert_kept::<super::Schedule>("2/run-self-test-schedule.json");
    }
}
