//! Whether the daemon's reconciles come to an end. A daemon that is not running is drift.

use model::health::Outcome;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    vec![match &view.daemon_failure {
        Some(problem) => Outcome::Fail(problem.clone()),
        None => Outcome::pass("no reconcile has crashed or is stuck"),
    }]
}
