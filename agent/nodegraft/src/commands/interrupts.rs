//! Turns the signals that would end a rollout's command into a call to stop it in good order.

use std::process::Command;
use std::time::{Duration, Instant};

use artifacts::signals::listen as listen_for;
use fleet::rollout::Interrupts;
use model::Result;
use tokio::signal::unix::SignalKind;

/// `timeout` and a shell that loses its terminal send one signal twice: to the process and to its group.
const ECHO: Duration = Duration::from_millis(200);

pub fn listen() -> Result<Interrupts> {
    let interrupts = Interrupts::default();
    if !ignores_hangups() {
        let mut hangups = listen_for(SignalKind::hangup())?;
        let interrupts = interrupts.clone();
        tokio::spawn(async move {
            // Nobody is there to ask a second time.
            if hangups.recv().await.is_some() && !interrupts.has_come() {
                interrupts.add();
            }
        });
    }
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let mut signals = listen_for(kind)?;
        let interrupts = interrupts.clone();
        tokio::spawn(async move {
            let mut last: Option<Instant> = None;
            while signals.recv().await.is_some() {
                if last.replace(Instant::now()).is_some_and(|last| last.elapsed() < ECHO) {
                    continue;
                }
                if !interrupts.has_come() {
                    tracing::warn!("calling it off; press Ctrl-C again to leave without waiting");
                }
                interrupts.add();
            }
        });
    }
    Ok(interrupts)
}

/// Whether this runs under `nohup`, which listening would undo. A child inherits an ignored signal, and
/// no safe call tells of one on every system.
fn ignores_hangups() -> bool {
    Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).status().is_ok_and(|end| end.success())
}
