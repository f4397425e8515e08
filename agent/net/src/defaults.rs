//! What every kind of connection has in common.

use std::time::Duration;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// `setup` also tells the release of a binary by it.
pub const USER_AGENT: &str = concat!("nodegraft/", env!("CARGO_PKG_VERSION"));
