//! Whether the machine can get credentials, and AWS accepts them.

use model::health::Outcome;

use crate::health::survey::{Probed, Survey};

pub async fn probe(survey: &Survey) -> Probed {
    Ok(match &survey.authentication().await.identity {
        Ok(Some(confirmation)) => Outcome::pass(confirmation),
        Ok(None) => Outcome::skip("the machine has not registered with SSM"),
        Err(problem) => Outcome::Fail(problem.clone()),
    })
}
