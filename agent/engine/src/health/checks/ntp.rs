//! Whether the clock is synchronized.

use model::Problem;
use model::health::Outcome;

use crate::health::debug_context::Probed;

pub async fn probe() -> Probed {
    if host::probes::clock_is_synchronized().await {
        return Ok(Outcome::pass("the clock is synchronized"));
    }
    Ok(Outcome::Warn(Problem::new(
        "the clock may drift",
        "no NTP service reports it as synchronized",
        "Run `timedatectl set-ntp true`, or set up chrony.",
    )))
}
