//! Whether pods can use the GPUs, now and after the next boot.

use model::health::Outcome;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    let Some(nvidia) = &view.nvidia else { return vec![Outcome::skip("spec.nvidia is not set")] };
    let found = model::nvidia::findings(nvidia);
    let mut outcomes: Vec<_> = found.problems().map(Outcome::Fail).collect();
    outcomes.extend(found.warnings.into_iter().map(Outcome::Warn));
    if outcomes.is_empty() {
        outcomes.push(Outcome::pass("no GPU is out of service"));
    }
    outcomes
}
