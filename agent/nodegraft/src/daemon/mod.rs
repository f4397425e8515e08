//! `nodegraft.service`. Each reconcile runs in a process of its own, so the daemon stays small and
//! outlives whatever a reconcile does. kubelet, the pods and the tunnel do not depend on it.
//!
//! The main thread supervises the reconciles and feeds systemd's watchdog, and touches no file.
//! Everything that does runs on the worker thread.

mod backoff;
mod child;
mod cluster_watch;
mod credentials;
mod file_watch;
mod metrics;
mod publish;
mod report;
mod shared;
mod supervisor;
mod systemd;

use std::sync::Arc;

use model::{Problem, Result};
use sd_notify::NotifyState;
use tokio::sync::oneshot;

use self::child::ReconcileProcess;
pub use self::child::reconcile_once;
use self::shared::Shared;
pub use self::systemd::{announce_ready, notify};
use crate::failure::Failure;

/// The AWS SDK's futures are large.
const WORKER_STACK: usize = 8 << 20;

pub async fn run() -> Result<(), Failure> {
    host::accounts::require_root("daemon")?;
    let stop = artifacts::signals::stop_requested()?;
    let shared = Arc::new(Shared::default());
    let worker_ended = start_worker(shared.clone())?;
    announce_ready();
    tokio::select! {
        () = supervisor::run(&shared, ReconcileProcess::spawn) => {
            tracing::info!("restarting, because the daemon's own files have changed");
        }
        () = systemd::feed_watchdog([&shared.supervisor_progress, &shared.worker_progress]) => {}
        () = stop => {
            notify(NotifyState::Stopping);
            report::announce_stop(&shared).await;
        }
        _ = worker_ended => {
            let fix = "Report this as a bug in nodegraft.";
            return Err(Problem::new("the daemon has failed", "its worker has ended", fix).into());
        }
    }
    Ok(())
}

/// The receiver resolves if the thread ends.
fn start_worker(shared: Arc<Shared>) -> Result<oneshot::Receiver<()>> {
    let failed = |error: std::io::Error| {
        let fix = "Check the limits on threads and open files.";
        Problem::new("cannot start the daemon", error.to_string(), fix)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(failed)?;
    let (running, ended) = oneshot::channel();
    let thread = std::thread::Builder::new().name("worker".into()).stack_size(WORKER_STACK);
    let spawned = thread.spawn(move || {
        let _running = running;
        runtime.block_on(work(&shared));
    });
    spawned.map(|_| ended).map_err(failed)
}

async fn work(shared: &Arc<Shared>) {
    tokio::join!(
        file_watch::follow(shared),
        publish::on_machine(shared),
        publish::in_cluster(shared),
        publish::machine_info(shared),
        report::publish(shared),
        metrics::serve(shared),
        cluster_watch::follow_node(shared),
        cluster_watch::follow_endpoint(shared),
        credentials::renew(),
        credentials::send_ssm_heartbeats(),
        shared.worker_progress.mark_while_scheduled(),
    );
}
