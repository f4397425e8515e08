//! Whether the AWS endpoints answer over TLS.

use model::health::Outcome;

use crate::health::survey::{Probed, Survey};

pub async fn probe(survey: &Survey) -> Probed {
    let hosts = survey.aws_hosts()?;
    let reached = survey.aws_replies().await.reached.clone();
    Ok(Outcome::of(reached.map(|()| format!("{} answer over TLS", hosts.join(", ")))))
}
