//! Whether swap would keep kubelet from starting.

use model::Problem;
use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let fail_swap_on = context.config.kubelet.setting("fail-swap-on", "failSwapOn");
    Ok(judge(&context.facts.swap.active, fail_swap_on.as_deref() == Some("false")))
}

fn judge(areas: &[String], is_tolerated: bool) -> Outcome {
    if areas.is_empty() {
        return Outcome::pass("swap is off");
    }
    let areas = areas.join(", ");
    if is_tolerated {
        return Outcome::pass(format!("kubelet tolerates {areas}"));
    }
    Outcome::Fail(Problem::new(
        "swap is on",
        format!("kubelet does not start with {areas} in use"),
        "`nodegraft init` or `repair` switches it off. To keep it, set spec.kubelet.config.failSwapOn to false.",
    ))
}

#[test]
fn swap_fails_unless_kubelet_tolerates_it() {
    use model::health::Verdict::{Fail, Pass};
    let areas = ["/swap.img".to_owned()];
    let outcomes = [judge(&[], false), judge(&areas, true), judge(&areas, false)];
    assert_eq!(outcomes.map(|outcome| outcome.verdict()), [Pass, Pass, Fail]);
}
