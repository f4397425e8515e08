//! The checks of a node, and what is made of their findings.

pub mod checks;
pub mod daemon_report;
pub mod events;
pub mod gate;
pub(crate) mod gpus;
pub mod metrics;
pub(crate) mod readiness;
mod survey;
mod view;

pub use self::gpus::await_gpu_plugin;
pub use self::survey::Survey;
pub use self::view::NodeView;
pub use crate::resources::probe::running_overlay;
