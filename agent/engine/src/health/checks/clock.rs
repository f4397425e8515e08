//! The clock's skew from that of AWS.

use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    context.aws_hosts()?;
    Ok(match &context.aws_replies().await.clock_offset {
        Some(Ok(seconds)) => Outcome::pass(format!("it is within {} s of AWS's", seconds + 1)),
        Some(Err(problem)) => Outcome::Fail(problem.clone()),
        None => Outcome::skip("no AWS endpoint has told its time"),
    })
}
