//! A Mac is never a node, so it has no saved settings, distribution packages or journal.

use std::path::PathBuf;

use artifacts::bundle::PackageSource;
use model::config::Overrides;
use model::os::Arch;
use model::proxy::Proxy;
use net::ProxyConfig;
use tracing::Metadata;

pub fn proxy() -> ProxyConfig {
    let settings = Proxy::from_variables(|name| std::env::var(name).ok());
    ProxyConfig::new(settings.unwrap_or_default(), Ok(None))
}

pub fn own_binary() -> PathBuf {
    std::env::current_exe().unwrap_or_default()
}

pub fn saved_flags() -> Option<Overrides> {
    None
}

/// A Mac's own processor says nothing about the servers, and most of those are amd64.
pub fn node_architecture() -> model::Result<Arch> {
    Ok(Arch::Amd64)
}

pub fn packages(_: Arch, _: &ProxyConfig) -> Option<Box<dyn PackageSource>> {
    None
}

pub enum Journal {}

impl Journal {
    pub fn open() -> Option<Self> {
        None
    }

    pub fn send(&self, _: &Metadata<'_>, _: &str) -> std::io::Result<()> {
        match *self {}
    }
}
