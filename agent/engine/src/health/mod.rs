//! The checks of a node, and what is made of their findings.

pub(crate) mod api_addresses;
pub mod checks;
pub mod daemon_report;
mod debug_context;
pub mod events;
pub mod gate;
pub(crate) mod gpus;
pub mod metrics;
pub(crate) mod readiness;
pub mod self_test;
pub(crate) mod serving_certificate;
mod view;

pub use self::debug_context::DebugContext;
pub use self::gpus::await_gpu_plugin;
pub use self::view::NodeView;
pub use crate::services::probe::running_overlay;
