use std::path::Path;
use std::time::Duration;

use artifacts::bundle::{PackOptions, PackageFiles, PackageSource};
use host::packages::Packages;
use model::os::{Arch, Os};
use net::ProxyConfig;

use crate::cli::Bundle;
use crate::failure::Failure;
use crate::{console, output};

pub async fn run(arguments: Bundle) -> Result<(), Failure> {
    let arch = super::architecture(arguments.arch.as_deref())?;
    let manifest = super::manifest(arguments.manifest.as_deref(), &arguments.region)?;
    let proxy = host::proxy::saved();
    let packages = if arguments.no_packages { None } else { LocalPackages::for_arch(arch, &proxy) };
    let binaries = super::binaries(Vec::new()).load()?;
    let options = PackOptions {
        version: arguments.version.parse()?,
        arch,
        manifest: &manifest,
        pause_image: &arguments.pause_image,
        packages: packages.as_ref().map(|packages| packages as &dyn PackageSource),
        binary: binaries.for_arch(arch).ok(),
        output: &arguments.output,
    };
    let summary = fleet::bundle::create(&options, &proxy, console::download_progress()).await?;
    console::finish();
    Ok(output::line(&summary)?)
}

/// This machine's package manager.
struct LocalPackages {
    os: Os,
    manager: Packages,
}

impl LocalPackages {
    fn for_arch(arch: Arch, proxy: &ProxyConfig) -> Option<Self> {
        match host::detect::platform() {
            Ok((os, own_arch)) if own_arch == arch => {
                let manager = Packages::new(os.package_manager(), Duration::ZERO, proxy);
                Some(Self { os, manager })
            }
            _ => {
                tracing::warn!(
                    "this machine is not a supported {arch} system, so the bundle gets no packages; the nodes must have iptables"
                );
                None
            }
        }
    }
}

impl PackageSource for LocalPackages {
    fn os(&self) -> &Os {
        &self.os
    }

    fn download<'a>(&'a self, name: &'a str, scratch: &'a Path) -> PackageFiles<'a> {
        Box::pin(self.manager.download(name, scratch))
    }
}
