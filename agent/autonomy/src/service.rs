//! Starts the service's parts, which all run on one thread.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use artifacts::{files, store};
use jiff::Timestamp;
use model::autonomy::{AutonomySettings, AutonomyStatus};
use model::{Problem, Result, paths};
use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::link::{self, ApiLink, Prober};
use crate::status::Status;
use crate::{clock, kubelet, outage, saved, services};

/// Well within the unit's `WatchdogSec`.
const WATCHDOG: Duration = Duration::from_secs(5);

pub async fn run() -> Result<()> {
    host::accounts::require_root("autonomy-service")?;
    let settings = settings()?;
    let stop = artifacts::signals::stop_requested()?;
    let status = Status::default();
    let link = watch::Sender::new(ApiLink::Unknown);
    let prober = Prober::default();
    let has_default_route = || host::interfaces::default_address().is_ok_and(|own| own.is_some());
    tokio::select! {
        never = link::follow(&link, async || prober.answers().await, has_default_route) => never,
        never = keep_pods(&settings, &status, link.subscribe()) => never,
        never = services::run(&settings.cluster_domain, &status, link.subscribe()) => never,
        never = feed_watchdog() => never,
        () = stop => Ok(()),
    }
}

/// What the unit runs when the service has ended, in whatever way.
pub async fn after_stop() -> Result<()> {
    host::accounts::require_root("autonomy-stopped")?;
    let (kubelet, table) = tokio::join!(kubelet::use_cluster(), services::remove_table());
    kubelet.and(table).and(files::remove(Path::new(AutonomyStatus::PATH)))
}

fn settings() -> Result<AutonomySettings> {
    let saved = store::load(Path::new(AutonomySettings::PATH), AutonomySettings::FORMAT)?;
    saved.ok_or_else(|| {
        let cause = format!("{} is missing", AutonomySettings::PATH);
        Problem::new("autonomy has no settings", cause, "Run `nodegraft repair`.")
    })
}

fn notify(state: NotifyState<'_>) {
    let _ = sd_notify::notify(&[state]);
}

async fn feed_watchdog() -> ! {
    loop {
        notify(NotifyState::Watchdog);
        sleep(WATCHDOG).await;
    }
}

/// Saves the pods or serves them, and never both.
async fn keep_pods(
    settings: &AutonomySettings,
    status: &Status,
    mut link: watch::Receiver<ApiLink>,
) -> ! {
    let directory = Path::new(paths::AUTONOMY_DIR).join("objects");
    let listed_at = Cell::new(None);
    let mut last_contact = None;
    loop {
        let now = *link.borrow_and_update();
        let work = async {
            match now {
                ApiLink::Unknown => std::future::pending().await,
                ApiLink::Up => {
                    status.note_return();
                    notify(NotifyState::Ready);
                    let saving = saved::follow(&directory, settings, status, &listed_at);
                    tokio::join!(saving, release_kubelet()).0
                }
                ApiLink::Down { since } => {
                    let silence = Timestamp::now().duration_since(since).unsigned_abs();
                    let began = Instant::now().checked_sub(silence);
                    last_contact = kubelet::contact_until(listed_at.take(), began).or(last_contact);
                    clock::pass_containers(&settings.kubelet_root).await;
                    status.note_outage(Timestamp::now() - silence);
                    let decided = || notify(NotifyState::Ready);
                    outage::serve(&directory, settings, status, last_contact, decided).await
                }
            }
        };
        tokio::select! {
            () = work => {}
            _ = link.changed() => {}
        }
    }
}

/// A kubelet that was starting just then is found at the second look.
async fn release_kubelet() {
    for _ in 0..2 {
        while let Err(problem) = kubelet::use_cluster().await {
            tracing::warn!("{}", problem.one_line());
            sleep(WATCHDOG).await;
        }
        sleep(Duration::from_secs(20)).await;
    }
}
