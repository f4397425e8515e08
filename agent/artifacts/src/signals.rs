//! Requests to stop.

use model::{Problem, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Ends at SIGTERM or SIGINT. From this call on, neither ends the process by itself.
pub fn stop_requested() -> Result<impl Future<Output = ()>> {
    let listen = |kind| {
        signal(kind).map_err(|error| {
            Problem::new("cannot listen for signals", error.to_string(), "Start it again.")
        })
    };
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
