//! Whether the API server can be reached. Any answer of its own counts, a refusal too.

use std::time::Duration;

use engine::state::{StateDir, not_joined};
use jiff::Timestamp;
use model::Result;
use net::Http;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

/// A probe that takes longer has failed.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const WHILE_UP: Duration = Duration::from_secs(5);
const WHILE_SILENT: Duration = Duration::from_secs(1);
/// One lost probe is no outage.
const OUTAGE_AFTER: Duration = Duration::from_secs(8);
/// At a boot kubelet waits for the verdict, and the network may still be coming up.
const OUTAGE_AT_START_AFTER: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApiLink {
    Unknown,
    Up,
    Down { since: Timestamp },
}

impl ApiLink {
    pub fn is_down(&self) -> bool {
        matches!(self, Self::Down { .. })
    }
}

pub async fn follow(link: &watch::Sender<ApiLink>, mut answers: impl AsyncFnMut() -> bool) -> ! {
    let mut silent_since = None;
    loop {
        let began = Instant::now();
        let before = *link.borrow();
        let has_answered = timeout(PROBE_TIMEOUT, answers()).await == Ok(true);
        if has_answered {
            silent_since = None;
            link.send_if_modified(|link| std::mem::replace(link, ApiLink::Up) != ApiLink::Up);
        } else {
            let silence = silent_since.get_or_insert(began).elapsed();
            let patience =
                if before == ApiLink::Unknown { OUTAGE_AT_START_AFTER } else { OUTAGE_AFTER };
            if !before.is_down() && silence >= patience {
                link.send_replace(ApiLink::Down { since: Timestamp::now() - silence });
            }
        }
        sleep_until(began + if has_answered { WHILE_UP } else { WHILE_SILENT }).await;
    }
}

/// Keeps its connection for as long as that works, since the line may be metered.
#[derive(Default)]
pub struct Prober {
    client: Option<(Http, String)>,
}

impl Prober {
    /// It sends no credentials, which may need AWS.
    pub async fn answers(&mut self) -> bool {
        // The cluster's CA or the proxy may have changed, so a failure leads to a new client.
        let Ok((http, url)) = self.client.take().map_or_else(open, Ok) else { return false };
        let Ok(reply) = http.send(http.get(&url)).await else { return false };
        if reply.bytes().await.is_ok() {
            self.client = Some((http, url));
        }
        true
    }
}

fn open() -> Result<(Http, String)> {
    let connection = StateDir::system().connection().ok_or_else(not_joined)?;
    let proxy = host::proxy::saved().bypassing(&connection, &[]);
    let http = Http::for_cluster(&connection.ca, None, None, &proxy)?;
    Ok((http, format!("{}/livez", connection.endpoint)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the verdict changes in the first two minutes, and whether it is then down.
    async fn verdicts(is_cut: impl Fn(u64) -> bool) -> Vec<(u64, bool)> {
        let began = Instant::now();
        let (link, mut seen) = watch::channel(ApiLink::Unknown);
        let answers = async || {
            if is_cut(began.elapsed().as_secs()) {
                std::future::pending::<()>().await;
            }
            true
        };
        let mut changes = Vec::new();
        let record = async {
            while seen.changed().await.is_ok() {
                changes.push((began.elapsed().as_secs(), seen.borrow().is_down()));
            }
        };
        tokio::select! {
            never = follow(&link, answers) => never,
            _ = timeout(Duration::from_secs(120), record) => {}
        }
        changes
    }

    #[tokio::test(start_paused = true)]
    async fn a_boot_without_the_line_is_an_outage_after_one_probe() {
        assert_eq!(verdicts(|second| second < 30).await, [(5, true), (30, false)]);
    }

    #[tokio::test(start_paused = true)]
    async fn short_drops_are_no_outage_and_a_longer_one_is() {
        assert_eq!(verdicts(|second| second % 20 == 10).await, [(0, false)]);
        let cut = verdicts(|second| (10..60).contains(&second)).await;
        assert_eq!(cut, [(0, false), (20, true), (60, false)]);
    }
}
