use engine::discover::SoftwareRequest;
use engine::ops::install::{self, InstallOptions, Installed};
use model::config::Artifacts;
use model::runtime::Source;

use crate::cli::Install;
use crate::failure::Failure;
use crate::{console, output};

pub async fn run(arguments: Install) -> Result<(), Failure> {
    host::accounts::require_root("install")?;
    let Install { region, timeout, mirror, .. } = arguments;
    let published = match arguments.credential_provider.as_deref() {
        Some("token") => Artifacts::Upstream,
        _ => Artifacts::Published,
    };
    let named =
        arguments.bundle.map(Artifacts::Bundle).or(mirror.manifest()?.map(Artifacts::Manifest));
    let software = SoftwareRequest {
        version: arguments.version.parse()?,
        containerd: if mirror.private_mode {
            Some(Source::None)
        } else {
            arguments.containerd_source.as_deref().and_then(Source::parse)
        },
        artifacts: &named.unwrap_or(published),
        region: crate::commands::region(&region)?,
    };
    let options = InstallOptions { software, packages: !mirror.private_mode };
    // A busy package manager is given up on first, so that the error can name its holder.
    let machine = super::this_machine(timeout / 2);
    let Installed { kubernetes, containerd, changes } =
        crate::commands::within(timeout, "install", install::install(&machine, &options)).await?;
    console::finish();
    let state = if changes == 0 { "was already installed" } else { "is installed" };
    let source = containerd.name();
    Ok(output::line(&format!("Kubernetes {kubernetes} {state} (containerd source: {source})."))?)
}
