//! Whether the cached AWS credentials are still valid.

use model::Problem;
use model::health::Outcome;

use crate::health::view::NodeView;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    vec![match view.credentials_until {
        None => Outcome::skip("the node holds no AWS credentials"),
        Some(until) if until >= view.now => Outcome::pass("the AWS credentials have not expired"),
        Some(until) => Outcome::Fail(Problem::new(
            "the AWS credentials have expired",
            format!("they ended at {until}, and have not been renewed"),
            "`journalctl -u nodegraft` and the check `identity` of `nodegraft debug` say why.",
        )),
    }]
}
