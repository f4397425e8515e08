//! Whether the machine can get credentials, and AWS accepts them.

use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    Ok(match &context.authentication().await.identity {
        Ok(Some(confirmation)) => Outcome::pass(confirmation),
        Ok(None) => Outcome::skip("the machine has not registered with SSM"),
        Err(problem) => Outcome::Fail(problem.clone()),
    })
}
