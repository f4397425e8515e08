//! Fetches the list of Kubernetes releases.

use std::path::Path;

use host::net::Http;
use model::Result;
use model::release::Manifest;

const MAX_MANIFEST: usize = 16 << 20;

/// `url` may also be an absolute path.
pub async fn manifest(http: &Http, url: &str) -> Result<Manifest> {
    let text = match url.starts_with('/') {
        true => host::files::read_at_most(Path::new(url), MAX_MANIFEST),
        false => http.fetch(|| http.get(url), MAX_MANIFEST).await.map(Vec::from),
    };
    let text =
        text.map_err(|problem| problem.during("cannot get the list of Kubernetes releases"))?;
    let shown = url.split('?').next().unwrap_or_default().to_owned();
    host::blocking(move || Manifest::parse(&text, &shown)).await
}
