//! Whether the API server authenticates the node under its own name.

use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let authentication = context.authentication().await;
    if !matches!(authentication.identity, Ok(Some(_))) {
        return Ok(Outcome::skip("it needs identity to pass"));
    }
    Ok(match &authentication.access {
        Ok(Some(access)) => {
            let endpoint = &access.cluster.connection.endpoint;
            Outcome::pass(format!("{endpoint} authenticates it as this node"))
        }
        Ok(None) => Outcome::skip("the token is good, and the node has no certificate yet"),
        Err(problem) => Outcome::Fail(problem.clone()),
    })
}
