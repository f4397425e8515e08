//! Whether all that the node's pool and class ask for is in force.

use model::Problem;
use model::health::Outcome;
use model::node_class::POD_GROUPS;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    let mut outcomes = Vec::from_iter(view.unhonoured_fields.clone().map(Outcome::Fail));
    if !view.inherited_ignored_fields.is_empty() {
        let names = Vec::from_iter(view.inherited_ignored_fields.iter().map(String::as_str));
        outcomes.push(Outcome::Warn(Problem::new(
            "fields of the node's class are not applied, because nodegraft 0.1 has joined this node",
            format!("spec.ignoreFields is taken to be [{}]", names.join(", ")),
            "Write that in the configuration, and leave out those that are to take effect.",
        )));
    }
    for selector in view.firewall.iter().flat_map(|status| &status.unmatched_selectors) {
        let effect = if selector == POD_GROUPS {
            "the pods are cut off from all outside this node"
        } else {
            "it opens nothing"
        };
        outcomes.push(Outcome::Fail(Problem::new(
            format!("{selector} matches no security group"),
            format!("the hub has sent none that fits, so {effect}"),
            "Correct the selector, or securityGroups in the hub's configuration.",
        )));
    }
    if outcomes.is_empty() {
        outcomes.push(Outcome::pass("no field is passed over unasked"));
    }
    outcomes
}
