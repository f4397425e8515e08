//! What the self-test has last found.

use model::health::Outcome;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView, check: &str) -> Vec<Outcome> {
    let Some(findings) = &view.self_test else {
        return vec![Outcome::skip("the self-test is switched off")];
    };
    let own = findings.iter().find(|finding| finding.check == check);
    vec![own.map_or(Outcome::skip("the self-test has not run yet"), |own| own.outcome.clone())]
}
