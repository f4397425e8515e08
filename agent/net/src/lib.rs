//! The one HTTP client, and TCP connections beside it. Every request goes through here, so names
//! resolve the same way everywhere, and DNS, routing and TLS failures are told apart in one place.

mod client;
mod defaults;
mod dial;
mod dns;
mod failure;
pub mod imds;
mod kubeconfig;
pub mod probe;
mod proxy;
mod response;
mod retry;
mod tls;

pub use self::client::{ApiRoute, Http};
pub use self::defaults::USER_AGENT;
pub use self::dial::{dial, dial_from, resolve, resolve_with_port};
pub use self::kubeconfig::{ClusterProxy, KubeconfigRoute, dial_via};
pub use self::proxy::ProxyConfig;
pub use self::response::{body, next_chunk, successful};
pub use self::retry::retrying;
