//! `nodegraft.service`: renews the node's credentials and enrolment, and sends SSM's heartbeat.
//! kubelet, the pods and the tunnel do not depend on it.

use std::time::Duration;

use host::units::Unit;
use identity::{Identity, Intent};
use jiff::Timestamp;
use model::config::Overrides;
use model::{Problem, paths};
use overlay::control::{Request, Status};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::cli::ConfigSource;
use crate::failure::Failure;

const HEARTBEAT: Duration = Duration::from_secs(300);
/// Also bounds how late a suspend, a clock step or a renewed certificate is noticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub async fn run() -> Result<(), Failure> {
    host::detect::require_root("daemon")?;
    let identity = Identity::saved()?;
    let mut stop = signal(SignalKind::terminate()).map_err(|error| {
        Problem::new("cannot listen for signals", error.to_string(), "Start the service again.")
    })?;
    let profile = identity.profile();
    tracing::info!(
        "keeping the {} credentials of the node {} fresh",
        profile.login.name(),
        profile.node_name
    );
    announce_ready();
    tokio::select! {
        () = renew(&identity) => {}
        () = heartbeat(&identity) => {}
        () = stay_enrolled() => {}
        () = watchdog() => {}
        _ = stop.recv() => notify(NotifyState::Stopping),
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
        self.pause = (self.pause * 2).clamp(Duration::from_secs(1), LONGEST_PAUSE);
        aws::jittered(self.pause)
    }
}

async fn renew(identity: &Identity) {
    let mut retries = Retries::default();
    loop {
        let pause = match identity.renew().await {
            Ok((lease, new)) => {
                let until = lease.credentials.expires.strftime("%Y-%m-%dT%H:%M:%SZ");
                if new {
                    tracing::info!("renewed the AWS credentials; they last until {until}");
                }
                notify(NotifyState::Status(&format!("Credentials last until {until}")));
                retries = Retries::default();
                let due = Duration::try_from(lease.renew_at().duration_since(Timestamp::now()));
                // With a clock that is far off, new credentials are due at once.
                due.unwrap_or(LONGEST_PAUSE).clamp(Duration::from_millis(100), LONGEST_PAUSE)
            }
            Err(problem) => {
                notify(NotifyState::Status(&format!(
                    "Cannot renew the credentials: {}",
                    problem.what
                )));
                retries.after(problem, "cannot renew the AWS credentials")
            }
        };
        sleep(pause).await;
    }
}

async fn heartbeat(identity: &Identity) {
    let (mut retries, mut first) = (Retries::default(), true);
    loop {
        let pause = match identity.heartbeat(first).await {
            Ok(()) => {
                (retries, first) = (Retries::default(), false);
                HEARTBEAT
            }
            Err(problem) => retries.after(problem, "cannot send SSM's heartbeat"),
        };
        sleep(pause).await;
    }
}

/// Enrols again when the certificate is due, or no hub agrees with the enrolment. The overlay's
/// word only prompts that: the join asks the hub for itself.
async fn stay_enrolled() {
    let mut retries = Retries::default();
    loop {
        sleep(Duration::from_secs(10)).await;
        let Ok(Some(enrolment)) = super::overlay::saved_enrolment() else { continue };
        let rejected = async {
            // Asking would start a service that someone has stopped.
            let running =
                Unit::look_up(paths::OVERLAY_UNIT).await.is_ok_and(|unit| unit.is_running());
            running
                && super::overlay::ask::<Status>(Request::Status).await.is_ok_and(|status| {
                    status.hubs.iter().any(|hub| hub.rejected || hub.outdated)
                        && !status.hubs.iter().any(|hub| hub.connected && !hub.outdated)
                })
        };
        if !enrolment.keys.need_certificate(Timestamp::now()) && !rejected.await {
            retries = Retries::default();
        } else if let Err(problem) = join_again().await {
            sleep(retries.after(problem, "cannot renew the overlay's enrolment")).await;
        }
    }
}

async fn join_again() -> Result<(), Problem> {
    let config =
        super::config::load(&ConfigSource { config_source: None }, &Overrides::default()).await;
    let config = config.map_err(|failure| {
        Problem::new("cannot use the configuration", failure.to_string(), "Correct it.")
    })?;
    let options =
        engine::Options { patience: LONGEST_PAUSE, progress: crate::console::download_progress() };
    engine::join(config, Intent::Unstated, &options).await.map(drop)
}
