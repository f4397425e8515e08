//! The checks of a node.

pub(crate) mod findings;
pub(crate) mod gpus;
pub(crate) mod member;
pub(crate) mod readiness;
pub(crate) mod surroundings;

pub use self::gpus::await_gpu_plugin;
pub use crate::resources::probe::running_overlay;
