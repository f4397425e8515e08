//! Keeps the AWS credentials fresh, and tells SSM that the machine is alive.

use std::time::Duration;

use backon::Retryable;
use identity::Identity;
use jiff::Timestamp;
use model::{Problem, Result};
use tokio::time::sleep;

use super::backoff::{BACKOFF, Delays, MAX_DELAY};

const HEARTBEAT: Duration = Duration::from_secs(300);

/// Waits while the machine has no AWS identity, or has another machine's. The reconciles report that.
async fn identity() -> Identity {
    let mut delays = Delays::default();
    loop {
        match Identity::saved() {
            Ok(identity) if identity.uses_iam() => return identity,
            _ => sleep(delays.longer()).await,
        }
    }
}

/// Backs off without end. A failure that goes on is logged once.
async fn persevere<T, F>(job: &str, attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut logged = String::new();
    let log_if_new = |problem: &Problem, _| {
        if logged != problem.what {
            logged.clone_from(&problem.what);
            tracing::warn!("{}", problem.clone().during(job).one_line());
        }
    };
    attempt.retry(BACKOFF).notify(log_if_new).await
}

pub async fn renew() {
    let attempt = || async { identity().await.renew().await };
    while let Ok((cached, is_new)) = persevere("cannot renew the AWS credentials", attempt).await {
        if is_new {
            let until = cached.credentials.expires;
            tracing::info!("renewed the AWS credentials; they last until {until:.0}");
        }
        let due = Duration::try_from(cached.renew_at().duration_since(Timestamp::now()));
        // With a clock that is far off, new credentials are due at once.
        sleep(due.unwrap_or(MAX_DELAY).clamp(Duration::from_millis(100), MAX_DELAY)).await;
    }
}

pub async fn send_ssm_heartbeats() {
    let send = |is_first| {
        let attempt = move || async move { identity().await.heartbeat(is_first).await };
        persevere("cannot send SSM's heartbeat", attempt)
    };
    let mut is_first = true;
    while send(is_first).await.is_ok() {
        is_first = false;
        sleep(HEARTBEAT).await;
    }
}
