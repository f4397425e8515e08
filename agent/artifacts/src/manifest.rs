//! Fetches a manifest of releases.

use std::path::Path;

use model::Result;
use model::manifest::Manifest;
use net::Http;

use crate::{blocking, files};

const MAX_BYTES: usize = 16 << 20;

/// `location` is a URL or an absolute path.
pub async fn fetch(http: &Http, location: &str) -> Result<Manifest> {
    let text = if location.starts_with('/') {
        files::read_at_most(Path::new(location), MAX_BYTES)
    } else {
        http.fetch(|| http.get(location), MAX_BYTES).await.map(Vec::from)
    };
    let text =
        text.map_err(|problem| problem.during("cannot get the list of Kubernetes releases"))?;
    // The query may hold a signature.
    let shown = location.split('?').next().unwrap_or_default().to_owned();
    blocking(move || Manifest::parse(&text, &shown)).await
}
