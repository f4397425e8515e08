//! Whether the last upgrade of Kubernetes has failed.

use model::health::Outcome;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    vec![match &view.failed_upgrade {
        Some(problem) => Outcome::Warn(problem.clone()),
        None => Outcome::pass("no failed upgrade is on record"),
    }]
}
