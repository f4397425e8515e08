//! The delays of the hub's retry loops. Each has jitter, which adds up to as much again.

use std::io;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder, Retryable};
use tokio::time::Instant;

const ENDLESS: ExponentialBuilder = ExponentialBuilder::new().with_jitter().without_max_times();

/// kube's own delays grow to half a minute, which a node that enrols would have to sit out.
const WATCH: ExponentialBuilder =
    ENDLESS.with_min_delay(Duration::from_millis(200)).with_max_delay(Duration::from_secs(2));
/// A watch that has lasted this long was a success.
const WATCH_RESET_AFTER: Duration = Duration::from_secs(10);

/// It grows slowly, so that a gateway soon learns whether it has to give way.
pub(crate) const VPC_ROUTES: ExponentialBuilder = ENDLESS
    .with_min_delay(Duration::from_millis(250))
    .with_factor(1.5)
    .with_max_delay(Duration::from_secs(15));

const SOCKET: ExponentialBuilder =
    ENDLESS.with_min_delay(Duration::from_millis(10)).with_max_delay(Duration::from_millis(250));

/// The delays between attempts to watch.
pub struct WatchBackoff {
    delays: ExponentialBackoff,
    last_failure: Instant,
}

impl Default for WatchBackoff {
    fn default() -> Self {
        Self { delays: WATCH.build(), last_failure: Instant::now() }
    }
}

impl Iterator for WatchBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        if self.last_failure.elapsed() > WATCH_RESET_AFTER {
            self.delays = WATCH.build();
        }
        self.last_failure = Instant::now();
        self.delays.next()
    }
}

impl kube::runtime::utils::Backoff for WatchBackoff {
    /// kube calls this before each list, also before one that will fail, so only time resets it.
    fn reset(&mut self) {}
}

/// Repeats an accept or a receive until it succeeds. A lack of descriptors or memory fails each
/// call at once, and would otherwise keep a processor busy.
pub async fn retry_socket<T, F>(call: impl FnMut() -> F) -> T
where
    F: Future<Output = io::Result<T>>,
{
    call.retry(SOCKET).await.expect("the backoff has no end")
}
