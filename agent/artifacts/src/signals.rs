//! Requests to stop, and to reload.

use model::{Problem, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// From this call on, the signal no longer ends the process.
pub fn listen(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| {
        Problem::new("cannot listen for signals", error.to_string(), "Start it again.")
    })
}

/// Each SIGHUP. From this call on, none ends the process.
pub fn reload_requests() -> Result<Signal> {
    listen(SignalKind::hangup())
}

/// Ends at SIGTERM or SIGINT. From this call on, neither ends the process by itself.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
