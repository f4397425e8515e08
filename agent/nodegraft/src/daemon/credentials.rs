//! Keeps the AWS credentials fresh, and tells SSM that the machine is alive.

use std::time::Duration;

use identity::Identity;
use jiff::Timestamp;
use tokio::time::sleep;

use super::{LONGEST_PAUSE, Retries};

const HEARTBEAT: Duration = Duration::from_secs(300);

/// Waits while the machine has none of AWS's, or has another's. The rounds report that.
async fn identity() -> Identity {
    let mut retries = Retries::default();
    loop {
        match Identity::saved() {
            Ok(identity) if identity.uses_iam() => return identity,
            _ => sleep(retries.longer()).await,
        }
    }
}

pub async fn renew() {
    let mut retries = Retries::default();
    loop {
        let pause = match identity().await.renew().await {
            Ok((lease, new)) => {
                if new {
                    let until = lease.credentials.expires;
                    tracing::info!("renewed the AWS credentials; they last until {until:.0}");
                }
                retries = Retries::default();
                let due = Duration::try_from(lease.renew_at().duration_since(Timestamp::now()));
                // With a clock that is far off, new credentials are due at once.
                due.unwrap_or(LONGEST_PAUSE).clamp(Duration::from_millis(100), LONGEST_PAUSE)
            }
            Err(problem) => retries.after(problem, "cannot renew the AWS credentials"),
        };
        sleep(pause).await;
    }
}

pub async fn heartbeat() {
    let (mut retries, mut first) = (Retries::default(), true);
    loop {
        let pause = match identity().await.heartbeat(first).await {
            Ok(()) => {
                (retries, first) = (Retries::default(), false);
                HEARTBEAT
            }
            Err(problem) => retries.after(problem, "cannot send SSM's heartbeat"),
        };
        sleep(pause).await;
    }
}
