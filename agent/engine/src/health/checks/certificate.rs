//! The Roles Anywhere certificate, which only its owner can replace.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use model::Problem;
use model::config::Provider;
use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};
use crate::health::view::NodeView;

const NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);
const NOT_USED: &str = "the node has no Roles Anywhere certificate";

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    vec![match &view.certificate {
        Some((path, until)) => expiry(path, *until, view.now),
        None => Outcome::skip(NOT_USED),
    }]
}

/// Also reads the key and the subject, and works before a join.
pub async fn probe(context: &DebugContext) -> Probed {
    let Provider::RolesAnywhere { settings, .. } = &context.config.provider else {
        return Ok(Outcome::skip(NOT_USED));
    };
    let path = &settings.certificate_path;
    let until = host::certificates::first_expiry(Path::new(path)).unwrap_or(Timestamp::MAX);
    Ok(match aws::certificate_files::inspect(settings) {
        // A role's trust policy need not tie the node's name to the subject.
        Some(issue) if issue.key == "nodeName" => Outcome::Warn(issue.problem),
        Some(issue) => Outcome::Fail(issue.problem),
        None => expiry(path, until, Timestamp::now()),
    })
}

fn expiry(path: &str, until: Timestamp, now: Timestamp) -> Outcome {
    if until.duration_since(now) >= NOTICE {
        return Outcome::pass(format!("{path} is valid until {until}"));
    }
    Outcome::Warn(Problem::new(
        format!("the certificate {path} expires at {until}"),
        "nodegraft cannot renew it, and without it the node gets no AWS credentials",
        "Get a new certificate from your CA, and put it and its key in place of the old ones.",
    ))
}
