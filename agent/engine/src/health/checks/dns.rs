//! Whether the names of the AWS endpoints resolve.

use futures::future::try_join_all;
use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let hosts = context.aws_hosts()?;
    Ok(match try_join_all(hosts.iter().map(|host| net::resolve(host))).await {
        Ok(_) => Outcome::pass(format!("all {} names of AWS resolve", hosts.len())),
        // Behind a proxy, the names need not resolve here.
        Err(problem) if context.aws_replies().await.reached.is_ok() => Outcome::Warn(problem),
        Err(problem) => Outcome::Fail(problem),
    })
}
