//! Signs that this process is getting somewhere. The daemon tells a long reconcile from a stuck one by
//! them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

static COUNT: AtomicU64 = AtomicU64::new(0);

pub fn note() {
    COUNT.fetch_add(1, Ordering::Relaxed);
}

/// Grows with each sign of progress.
pub fn count() -> u64 {
    COUNT.load(Ordering::Relaxed)
}

/// Counts a wait as progress. Only for one that is long by design, and has a deadline of its own.
pub async fn while_waiting<T>(wait: impl Future<Output = T>) -> T {
    let keep_noting = async {
        loop {
            note();
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    };
    tokio::select! {
        biased;
        outcome = wait => outcome,
        never = keep_noting => never,
    }
}
