//! `setup --hub-host`: installs a hub over SSH, for a cluster that a kubeconfig names.

mod files;
mod install;
mod plan;
mod remove;
mod service;
mod session;
mod settings;
mod survey;

pub use self::install::install;
pub use self::remove::remove;
pub use self::session::HubHostOptions;
pub use self::settings::HubFlags;
