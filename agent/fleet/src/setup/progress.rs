//! Keeps a long wait from looking like a hang.

use std::time::Duration;

use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(30);

pub async fn waiting_for<T>(what: &str, work: impl Future<Output = T>) -> T {
    let remind = async {
        loop {
            sleep(INTERVAL).await;
            tracing::info!("still waiting for {what}");
        }
    };
    tokio::select! {
        done = work => done,
        never = remind => never,
    }
}
