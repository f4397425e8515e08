//! systemd's notifications and its watchdog.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// A loop that has shown no progress for this long starves the watchdog, and systemd then restarts the
/// daemon. The supervisor gives up on a reconcile sooner.
pub const MAX_SILENCE: Duration = Duration::from_secs(7 * 60);

pub fn announce_ready() {
    notify(NotifyState::Ready);
}

pub fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// When one of the daemon's loops last got somewhere.
pub struct Progress(watch::Sender<Instant>);

impl Default for Progress {
    fn default() -> Self {
        Self(watch::Sender::new(Instant::now()))
    }
}

impl Progress {
    pub fn mark(&self) {
        self.0.send_replace(Instant::now());
    }

    pub fn is_recent(&self) -> bool {
        self.0.borrow().elapsed() < MAX_SILENCE
    }

    /// For a thread whose tasks mostly wait: this stops when one of them blocks it.
    pub async fn mark_while_scheduled(&self) {
        loop {
            self.mark();
            sleep(Duration::from_secs(60)).await;
        }
    }
}

pub async fn feed_watchdog(loops: [&Progress; 2]) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    feed(&loops, limit / 3, || notify(NotifyState::Watchdog)).await;
}

async fn feed(loops: &[&Progress], interval: Duration, ping: impl Fn()) {
    loop {
        if loops.iter().all(|progress| progress.is_recent()) {
            ping();
        }
        sleep(interval).await;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_silent_loop_starves_the_watchdog() {
        let began = Instant::now();
        let [running, stuck] = [Progress::default(), Progress::default()];
        let interval = Duration::from_secs(20);
        let last_ping = Cell::new(Duration::ZERO);
        let loops = [&running, &stuck];
        tokio::select! {
            () = feed(&loops, interval, || last_ping.set(began.elapsed())) => {}
            () = running.mark_while_scheduled() => {}
            () = sleep(3 * MAX_SILENCE) => {}
        }
        assert_eq!(last_ping.get(), MAX_SILENCE - interval);
    }
}
