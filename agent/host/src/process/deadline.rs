//! How long a child process is waited for.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::progress;

/// For an ordinary command.
pub const SHORT: Duration = Duration::from_secs(120);
/// For a long command that shows no activity.
pub const IDLE: Duration = Duration::from_secs(5 * 60);
/// For a long command, however busy.
pub const LONGEST: Duration = Duration::from_secs(3 * 3600);
pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);

/// Resolves, with the cause, when an ordinary command is out of time.
pub async fn of_short_command() -> String {
    sleep(SHORT).await;
    format!("it did not finish in {} s", SHORT.as_secs())
}

/// Resolves, with the cause, when a download or a build is out of time. `has_worked` says whether it
/// has done anything since the last call.
pub async fn of_long_command(mut has_worked: impl FnMut() -> bool) -> String {
    let began = Instant::now();
    let mut last_active = began;
    loop {
        sleep(SAMPLE_INTERVAL).await;
        if has_worked() {
            progress::note();
            last_active = Instant::now();
        }
        if last_active.elapsed() >= IDLE {
            return format!("it has done nothing for {} minutes", IDLE.as_secs() / 60);
        }
        if began.elapsed() >= LONGEST {
            return format!("it did not finish in {} hours", LONGEST.as_secs() / 3600);
        }
    }
}
