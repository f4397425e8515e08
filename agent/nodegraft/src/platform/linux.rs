use std::path::Path;
use std::time::Duration;

use artifacts::bundle::{PackageFiles, PackageSource};
pub use host::detect::own_binary;
use host::packages::Packages;
pub use host::proxy::saved as proxy;
use model::config::Overrides;
use model::os::{Arch, Os};
use net::ProxyConfig;
use systemd_journal_logger::{JournalLog, connected_to_journal};
use tracing::{Level, Metadata};

/// Those of this node's earlier `init` runs.
pub fn saved_flags() -> Option<Overrides> {
    engine::state::StateDir::system().flags_file()
}

/// That of the nodes, where none is named.
pub fn node_architecture() -> model::Result<Arch> {
    Arch::identify(std::env::consts::ARCH)
}

/// `None` unless this machine could be a node of that architecture.
pub fn packages(arch: Arch, proxy: &ProxyConfig) -> Option<Box<dyn PackageSource>> {
    let (os, _) = host::detect::platform().ok().filter(|(_, own)| *own == arch)?;
    let manager = Packages::new(os.package_manager(), Duration::ZERO, proxy);
    Some(Box::new(LocalPackages { os, manager }))
}

/// This machine's package manager.
struct LocalPackages {
    os: Os,
    manager: Packages,
}

impl PackageSource for LocalPackages {
    fn os(&self) -> &Os {
        &self.os
    }

    fn download<'a>(&'a self, name: &'a str, scratch: &'a Path) -> PackageFiles<'a> {
        Box::pin(self.manager.download(name, scratch))
    }
}

pub struct Journal(JournalLog);

impl Journal {
    /// `None` unless systemd has started this process.
    pub fn open() -> Option<Self> {
        if !connected_to_journal() {
            return None;
        }
        Some(Self(JournalLog::new().ok()?.with_syslog_identifier("nodegraft".into())))
    }

    /// The journal's writer takes the `log` crate's records.
    pub fn send(&self, metadata: &Metadata<'_>, text: &str) -> std::io::Result<()> {
        let level = match *metadata.level() {
            Level::ERROR => log::Level::Error,
            Level::WARN => log::Level::Warn,
            Level::INFO => log::Level::Info,
            Level::DEBUG => log::Level::Debug,
            Level::TRACE => log::Level::Trace,
        };
        self.0.journal_send(
            &log::Record::builder()
                .level(level)
                .target(metadata.target())
                .module_path(metadata.module_path())
                .file(metadata.file())
                .line(metadata.line())
                .args(format_args!("{text}"))
                .build(),
        )
    }
}
