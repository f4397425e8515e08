//! The signing keys of package repositories.

use model::{Problem, Result};

use super::context::HostContext;

/// From the cache, once it has been fetched.
pub async fn cached(context: &HostContext, url: &str) -> Result<String> {
    let kept = context.cache.find_named(url).and_then(|path| std::fs::read_to_string(path).ok());
    if let Some(key) = kept {
        return Ok(key);
    }
    let key = fetch(context, url).await?;
    context.cache.keep_named(url, key.as_bytes()).map(|_| key)
}

pub async fn fetch(context: &HostContext, url: &str) -> Result<String> {
    const WHAT: &str = "cannot get the key of a package repository";
    let http = &context.http;
    let key =
        http.fetch(|| http.get(url), 1 << 16).await.map_err(|problem| problem.during(WHAT))?;
    let key =
        String::from_utf8(key.into()).ok().filter(|key| key.contains("BEGIN PGP PUBLIC KEY BLOCK"));
    key.ok_or_else(|| {
        Problem::new(WHAT, format!("{url} is not a PGP key"), "Check any proxy in between.")
    })
}
