//! `nodegraft-gpu.service`: watches the GPUs through NVML, describes them to containerd, and offers
//! them to kubelet. NVML is loaded at run time, so only a dynamically linked binary can run this.

mod api;
mod cdi;
mod fabric;
#[path = "../../model/src/nvidia/inventory.rs"]
mod inventory;
mod monitor;
mod nvml;
mod plugin;
mod server;
mod state;
mod topology;

use std::process::ExitCode;
use std::time::Duration;

use sd_notify::NotifyState;
use systemd_journal_logger::JournalLog;
use tokio::sync::oneshot;

use crate::state::SharedInventory;

pub const NAME: &str = "nodegraft-gpu";
/// kubelet starts after this service. A driver that hangs must not keep the whole node down.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Ends when the driver has changed, since a process cannot exchange the NVML that it has loaded.
/// systemd then starts it again.
pub fn run() -> ExitCode {
    // It may run from memory, where it has no file to be named after.
    let _ = std::fs::write("/proc/self/comm", NAME);
    let journal = JournalLog::new().map(|journal| journal.with_syslog_identifier(NAME.into()));
    if journal.is_ok_and(|journal| journal.install().is_ok()) {
        log::set_max_level(log::LevelFilter::Info);
    }
    let plugin_enabled =
        std::env::var_os("NODEGRAFT_DEVICE_PLUGIN").is_none_or(|value| value != "off");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.and_then(|runtime| runtime.block_on(serve(plugin_enabled))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("cannot watch the GPUs: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(plugin_enabled: bool) -> std::io::Result<()> {
    let state = SharedInventory::load(plugin_enabled);
    let (scanned, first_scan) = oneshot::channel();
    let (changed, driver_change) = oneshot::channel();
    let monitored = state.clone();
    std::thread::Builder::new().name("nvml".into()).spawn(move || {
        monitor::run(&monitored, scanned);
        let _ = changed.send(());
    })?;
    if tokio::time::timeout(START_TIMEOUT, first_scan).await.is_err() {
        state.update(|inventory| inventory.error = Some("the driver does not answer".into()));
    }
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    tokio::select! {
        () = plugin::run(&state), if plugin_enabled => Ok(()),
        ended = driver_change => ended.map_err(|_| std::io::Error::other("the NVML thread has ended")),
    }
}
