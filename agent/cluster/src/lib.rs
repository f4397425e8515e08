//! What a node asks of the Kubernetes API, within the RBAC permissions of a node identity. [`admin`]
//! has what an administrator asks, and [`overlay_peers`] the overlay's records.

pub mod addons;
pub mod admin;
pub mod api_error;
pub mod bootstrap;
mod csr;
pub mod election;
pub mod failure_log;
pub mod holding;
pub mod hub_setup;
mod kubeconfig;
pub mod machine_info;
pub mod manifest;
pub mod networks;
mod node;
mod node_client;
pub mod node_groups;
pub mod node_names;
pub mod node_report;
pub mod overlay_peers;
mod pods;
pub mod policies;
mod reports;
mod requests;
mod services;
mod transport;

pub use self::csr::CsrResult;
pub use self::node::{Node, Readiness};
pub use self::node_client::{AuthStatus, NodeClient};
pub use self::services::ServiceLookup;
pub use self::transport::{ClientAuth, TokenSource, reach};
