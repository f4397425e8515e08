//! Retries after transient failures.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use model::{Problem, Result};

/// With jitter, the three delays average 0.1, 0.4 and 1.7 seconds.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(70))
    .with_factor(4.0)
    .with_max_times(3)
    .with_jitter();

/// Makes up to four attempts while the failure is transient.
pub async fn retrying<T, F>(attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    attempt.retry(BACKOFF).when(Problem::is_transient).notify(log_retry).await
}

fn log_retry(problem: &Problem, _delay: Duration) {
    tracing::debug!("trying again: {}", problem.one_line());
}
