//! What one node has been saying of another, in its answers to this hub's surveys.

use std::time::Duration;

use mesh::frame::Sighting;
use tokio::time::Instant;

/// Two surveys may go unanswered.
const FRESH: Duration = Duration::from_secs(16);

#[derive(Debug, Clone, Copy)]
pub struct ProbeHistory {
    pub sighting: Sighting,
    /// The first of an unbroken series of such answers.
    since: Instant,
    /// The last of them.
    pub at: Instant,
}

impl ProbeHistory {
    pub fn after(earlier: Option<Self>, sighting: Sighting) -> Self {
        let at = Instant::now();
        let same = earlier.filter(|earlier| earlier.sighting == sighting && earlier.is_fresh());
        Self { sighting, since: same.map_or(at, |earlier| earlier.since), at }
    }

    pub fn is_fresh(&self) -> bool {
        self.at.elapsed() < FRESH
    }

    pub fn duration(&self) -> Duration {
        self.at - self.since
    }
}
