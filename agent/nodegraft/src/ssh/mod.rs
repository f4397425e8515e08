//! Runs nodegraft on other machines, through the system's `ssh`.

pub mod askpass;
mod host_key;
mod hosts_file;
mod job;
mod programs;
mod session;
mod target;
mod trouble;

pub use self::job::{Ending, Job};
pub use self::programs::Programs;
pub use self::session::Session;
pub use self::target::Target;
