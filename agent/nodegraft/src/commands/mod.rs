pub mod config;
pub mod credentials;
pub mod daemon;
pub mod hub;
pub mod init;
pub mod install;
pub mod overlay;
