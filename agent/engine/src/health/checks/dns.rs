//! Whether the names of the AWS endpoints resolve.

use futures::future::try_join_all;
use model::health::Outcome;

use crate::health::survey::{Probed, Survey};

pub async fn probe(survey: &Survey) -> Probed {
    let hosts = survey.aws_hosts()?;
    Ok(match try_join_all(hosts.iter().map(|host| net::resolve(host))).await {
        Ok(_) => Outcome::pass(format!("all {} names of AWS resolve", hosts.len())),
        // Behind a proxy, the names need not resolve here.
        Err(problem) if survey.aws_replies().await.reached.is_ok() => Outcome::Warn(problem),
        Err(problem) => Outcome::Fail(problem),
    })
}
