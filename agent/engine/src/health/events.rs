//! Turns findings into Events on the Node.

use jiff::{SignedDuration, Timestamp};
use model::health::{Event, Health, NODE_CHECK, Outcome};
use model::repair::History;

use super::checks::CERTIFICATE_CHECK;

const REMINDER: SignedDuration = SignedDuration::from_hours(24);

/// Each repair makes one Event, and a standing problem one a day.
pub fn queue(history: &mut History, health: &Health, now: Timestamp) {
    let findings = health.findings();
    let standing: Vec<_> = findings
        .iter()
        .filter_map(|finding| match &finding.outcome {
            // The cluster either knows that already, or cannot be told.
            _ if finding.check == NODE_CHECK => None,
            Outcome::Fail(problem) => Some(("NeedsAttention", problem)),
            Outcome::Warn(problem) if finding.check == CERTIFICATE_CHECK => {
                Some(("CertificateExpiring", problem))
            }
            _ => None,
        })
        .collect();
    history.announced.retain(|what, at| {
        now < *at + REMINDER && standing.iter().any(|(_, problem)| problem.what == *what)
    });

    // An Event is named after its time, so no two may share one.
    let mut at = now;
    let mut queue = |history: &mut History, is_warning, reason, message: String| {
        at += SignedDuration::from_nanos(1);
        history.queue(Event::new(at, is_warning, reason, &message));
    };
    for step in &health.repaired {
        queue(history, false, "Repaired", step.to_string());
    }
    for (reason, problem) in standing {
        if !history.announced.contains_key(&problem.what) {
            history.announced.insert(problem.what.clone(), now);
            queue(history, true, reason, problem.one_line());
        }
    }
}
