//! The commands that run on a node or a hub itself, and so only on Linux.

mod cni;
mod config;
mod controller;
mod credentials;
mod debug;
mod dispatch;
mod hub;
mod init;
mod install;
mod overlay;
mod policy;
mod reboot;
mod repair;
mod shutdown;
mod summary;
mod uninstall;
mod upgrade;

use std::time::Duration;

use engine::linux::Linux;
use engine::resources::HostOptions;

pub use self::dispatch::dispatch;

fn this_machine(package_lock_timeout: Duration) -> Linux {
    let progress = crate::console::download_progress();
    Linux::new(HostOptions { package_lock_timeout, progress, in_daemon: false })
}
