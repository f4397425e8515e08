//! Whether the findings of a new nodegraft's daemon let it stay.

use model::health::{DAEMON_CHECK, Findings, Outcome};
use model::{Problem, Result, Version};

use super::daemon_report::DaemonReport;

/// The daemons before it publish no findings.
const FIRST_JUDGEABLE: Version = Version(0, 2, 0);
const FIX: &str = "See `journalctl -u nodegraft`.";

pub fn check_can_judge(version: Version) -> Result<()> {
    if version >= FIRST_JUDGEABLE {
        return Ok(());
    }
    Err(Problem::new(
        format!("cannot downgrade to nodegraft {version}"),
        format!(
            "before {FIRST_JUDGEABLE}, the daemon does not report its health checks, so a failure could not be told and rolled back"
        ),
        "To go back, uninstall the node and join it again with that binary. The node is unchanged.",
    ))
}

/// The node's health before the switch.
pub struct FindingsBaseline {
    /// As `status` has found them.
    pub observed: Findings,
    /// The old daemon's, which include failures that only a repair runs into.
    pub reported: Option<DaemonReport>,
}

impl FindingsBaseline {
    /// `report` is that of the daemon which is running now.
    pub fn judge(&self, report: Option<&DaemonReport>) -> Result<()> {
        let old_invocation = self.reported.as_ref().map(|old| &old.invocation);
        let Some(report) = report.filter(|report| Some(&report.invocation) != old_invocation)
        else {
            let what = "nodegraft.service has not come back";
            return Err(Problem::new(what, "it has not finished a reconcile", FIX));
        };
        // This counts even where the old daemon had failed too, since the other findings are then void.
        if let Some(problem) = report.findings.problem_of(DAEMON_CHECK) {
            return Err(problem.clone());
        }
        let mut baselines = vec![self.observed.clone()];
        baselines.extend(self.reported.iter().map(|old| old.findings.clone()));
        let mut regressions = report.findings.regressions(&baselines);
        if !report.repairs_drift {
            // A release may want other files, and this daemon is not allowed to write them.
            regressions.retain(|finding| !matches!(finding.outcome, Outcome::Drift(_)));
        }
        if regressions.is_empty() {
            return Ok(());
        }
        let lines: Vec<_> = regressions
            .iter()
            .map(|finding| format!("{}: {}", finding.check, finding.outcome.detail()))
            .collect();
        Err(Problem::new("a health check has got worse", lines.join("\n"), FIX))
    }
}
