//! `bundle`: packs everything that a join would download into one file.

use artifacts::bundle::{self, PackOptions};
use artifacts::download::Progress;
use model::Result;
use net::{Http, ProxyConfig};

/// Gives a sentence that says what the bundle holds.
pub async fn create(
    options: &PackOptions<'_>,
    proxy: &ProxyConfig,
    progress: Progress,
) -> Result<String> {
    let index = bundle::pack(&Http::public(proxy)?, options, progress).await?;
    let mut parts = vec![format!("Kubernetes {}", index.release.version), "containerd".into()];
    parts.extend(index.release.pause);
    parts.extend(index.system.map(|system| format!("packages for {system}")));
    if options.binary.is_some() {
        parts.push("nodegraft".into());
    }
    Ok(format!("{} holds, for {}: {}.", options.output.display(), options.arch, parts.join(", ")))
}
