//! Runs nodegraft on other machines, through the system's `ssh`.

pub mod askpass;
mod client;
mod failure;
mod host_key;
mod hosts_file;
mod job;
mod settings;
mod target;

pub(crate) use self::client::SshClient;
pub(crate) use self::host_key::HostKeyPrompt;
pub use self::hosts_file::Placement;
pub(crate) use self::job::{ATTACHMENT, Job, JobResult};
pub use self::target::{SshOptions, Target};
