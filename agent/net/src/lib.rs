//! The one HTTP client, and TCP connections beside it. Every request goes through here, so names
//! resolve the same way everywhere, and DNS, routing and TLS failures are told apart in one place.

mod client;
mod dial;
mod dns;
mod failure;
pub mod imds;
mod kubeconfig;
mod proxy;
mod response;
mod retry;
mod tls;

use std::time::Duration;

pub use self::client::{ApiRoute, Http};
pub use self::dial::{dial, dial_from, resolve, resolve_with_port};
pub use self::kubeconfig::{ClusterProxy, KubeconfigRoute, dial_via};
pub use self::proxy::ProxyConfig;
pub use self::response::{body, next_chunk, successful};
pub use self::retry::retrying;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("nodegraft/", env!("CARGO_PKG_VERSION"));
