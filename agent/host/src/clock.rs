//! The system's clock.

use std::time::{SystemTime, UNIX_EPOCH};

use model::{Problem, Result};
use nix::time::{ClockId, clock_settime};

pub fn set(time: SystemTime) -> Result<()> {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    clock_settime(ClockId::CLOCK_REALTIME, since_epoch.into()).map_err(|error| {
        Problem::new("cannot set the clock", error.to_string(), "Set it with `timedatectl`.")
    })
}
