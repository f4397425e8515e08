//! The delays between the daemon's attempts.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Also bounds how late a suspend, a clock step or a renewed certificate is noticed.
pub const MAX_DELAY: Duration = Duration::from_secs(30);

/// Jitter can double a delay. They stay short, so that a node is back soon after AWS is.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(MAX_DELAY.as_secs() / 2))
    .with_jitter()
    .without_max_times();

/// For a loop that goes on after a success too.
pub struct Delays(ExponentialBackoff);

impl Default for Delays {
    fn default() -> Self {
        Self(BACKOFF.build())
    }
}

impl Delays {
    pub fn longer(&mut self) -> Duration {
        self.0.next().unwrap_or(MAX_DELAY)
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
