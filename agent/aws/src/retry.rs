//! The one retry policy of all AWS calls.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};

use crate::error::Error;

/// Long enough for a fleet that joins at once, and exceeds the account's quotas, to spread out. Jitter
/// adds up to as much again to each delay.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_factor(3.0)
    .with_max_delay(Duration::from_secs(8))
    .with_max_times(8)
    .with_jitter();
/// Only throttling is retried more often.
const MAX_RETRIES: usize = 3;

/// For a call that is safe to repeat.
pub async fn retrying<T, F>(attempt: impl FnMut() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    retrying_when(Error::is_transient, attempt).await
}

pub async fn retrying_when<T, F>(
    is_retryable: fn(&Error) -> bool,
    attempt: impl FnMut() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let mut failures = 0;
    let should_retry = move |error: &Error| {
        failures += 1;
        is_retryable(error) && (failures <= MAX_RETRIES || error.is_throttling())
    };
    attempt.retry(BACKOFF).when(should_retry).await
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use tokio::time::Instant;

    use super::*;
    use crate::error::Refusal;

    /// How many attempts a call gets that always fails so, and how long they take.
    async fn attempts(status: u16, code: &str) -> (usize, Duration) {
        let began = Instant::now();
        let mut count = 0;
        let result = retrying(|| {
            count += 1;
            std::future::ready(Err::<(), _>(Error::Refused(Refusal::new("a:B", status, code, ""))))
        });
        assert!(result.await.is_err());
        (count, began.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn throttling_is_retried_longest_and_a_denial_never() {
        assert_eq!(attempts(403, "AccessDenied").await.0, 1);
        assert_eq!(attempts(503, "").await.0, 4);
        let (count, waited) = attempts(400, "ThrottlingException").await;
        assert_eq!(count, 9);
        assert!((36..=72).contains(&waited.as_secs()), "{waited:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn callers_do_not_retry_in_step() {
        let mut waits = BTreeSet::new();
        for _ in 0..10 {
            waits.insert(attempts(429, "").await.1);
        }
        assert!(waits.len() > 1);
    }
}
