//! The hub's resources in the Kubernetes API, and how the API's errors read.

use std::time::{Duration, Instant};

pub use cluster::api_error::is_conflict;
pub use cluster::overlay_peers::{APPLY_MANIFEST, NAMESPACE, Record, explain};
use kube::runtime::utils::Backoff;

pub const GROUP: &str = "nodegraft:hubs";

/// Pauses between attempts to watch. kube's own grow to half a minute, which a node would sit out.
#[derive(Default)]
pub struct Pauses {
    length: Duration,
    last: Option<Instant>,
}

impl Iterator for Pauses {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        if self.last.is_some_and(|last| last.elapsed() > Duration::from_secs(10)) {
            self.length = Duration::ZERO;
        }
        self.length = (self.length * 2).clamp(Duration::from_millis(200), Duration::from_secs(3));
        self.last = Some(Instant::now());
        Some(self.length)
    }
}

impl Backoff for Pauses {
    /// kube calls this before each list, also before one that will fail, so only time starts them over.
    fn reset(&mut self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_while_each_list_fails() {
        let mut pauses = Pauses::default();
        let lengths = [(); 6].map(|()| {
            pauses.reset();
            pauses.next().unwrap().as_millis()
        });
        assert_eq!(lengths, [200, 400, 800, 1600, 3000, 3000]);
    }
}
