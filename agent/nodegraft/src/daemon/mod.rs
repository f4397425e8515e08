//! `nodegraft.service`. It only keeps time and listens: each round runs in a process of its own,
//! so the service stays small and outlives whatever a round does. kubelet, the pods and the tunnel
//! do not depend on it.

mod credentials;
mod metrics;
mod rounds;

use std::time::Duration;

use model::Problem;
use sd_notify::NotifyState;
use tokio::time::sleep;

use self::rounds::Rounds;
pub use self::rounds::round;
use crate::failure::Failure;

/// Also bounds how late a suspend, a clock step or a renewed certificate is noticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub async fn run() -> Result<(), Failure> {
    host::detect::require_root("daemon")?;
    let stop = host::signals::stop_requested()?;
    let rounds = Rounds::default();
    announce_ready();
    tokio::select! {
        () = rounds.keep_going() => tracing::info!("restarting, because the service's own files have changed"),
        () = rounds.follow_node() => {}
        () = rounds.follow_endpoint() => {}
        () = credentials::renew() => {}
        () = credentials::heartbeat() => {}
        () = metrics::serve(&rounds) => {}
        () = watchdog() => {}
        () = stop => notify(NotifyState::Stopping),
    }
    Ok(())
}

pub fn announce_ready() {
    notify(NotifyState::Ready);
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

async fn watchdog() {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        notify(NotifyState::Watchdog);
        sleep(limit / 3).await;
    }
}

/// Pauses between failed attempts. They stay short, so that a node is back soon after AWS is, and
/// a failure that goes on is logged once.
#[derive(Default)]
struct Retries {
    pause: Duration,
    logged: Option<String>,
}

impl Retries {
    fn after(&mut self, problem: Problem, what: &str) -> Duration {
        if self.logged.replace(problem.what.clone()).as_ref() != Some(&problem.what) {
            tracing::warn!("{}", problem.during(what).one_line());
        }
        self.longer()
    }

    fn longer(&mut self) -> Duration {
        self.pause = (self.pause * 2).clamp(Duration::from_secs(1), LONGEST_PAUSE);
        aws::jittered(self.pause)
    }
}
