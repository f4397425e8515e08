//! Whether the AWS endpoints answer over TLS.

use model::health::Outcome;

use crate::health::debug_context::{DebugContext, Probed};

pub async fn probe(context: &DebugContext) -> Probed {
    let hosts = context.aws_hosts()?;
    let reached = context.aws_replies().await.reached.clone();
    Ok(Outcome::of(reached.map(|()| format!("{} answer over TLS", hosts.join(", ")))))
}
