use artifacts::bundle::{PackOptions, PackageSource};
use model::os::Arch;
use net::ProxyConfig;

use crate::cli::Bundle;
use crate::failure::Failure;
use crate::{console, output};

pub async fn run(arguments: Bundle) -> Result<(), Failure> {
    let arch = super::architecture(arguments.arch.as_deref())?;
    let manifest = super::manifest(arguments.manifest.as_deref(), &arguments.region)?;
    let proxy = crate::platform::proxy();
    let packages = if arguments.no_packages { None } else { local_packages(arch, &proxy) };
    let binaries = super::binaries(arguments.binary.iter().cloned().collect()).load()?;
    let binary = match binaries.for_arch(arch) {
        Err(problem) if arguments.binary.is_some() => return Err(problem.into()),
        found => found.ok(),
    };
    let options = PackOptions {
        version: arguments.version.parse()?,
        arch,
        manifest: &manifest,
        pause_image: &arguments.pause_image,
        packages: packages.as_deref(),
        binary,
        output: &arguments.output,
    };
    let summary = fleet::bundle::create(&options, &proxy, console::download_progress()).await?;
    console::finish();
    Ok(output::line(&summary)?)
}

fn local_packages(arch: Arch, proxy: &ProxyConfig) -> Option<Box<dyn PackageSource>> {
    let packages = crate::platform::packages(arch, proxy);
    if packages.is_none() {
        tracing::warn!(
            "this machine is not a supported {arch} system, so the bundle gets no packages; the nodes must have iptables"
        );
    }
    packages
}
