//! Files that nodegraft fetches, keeps and writes: staged files, state files, the cache, downloads,
//! images, manifests, bundles and mirrors. Nothing here needs Linux.

pub mod archive;
pub mod bundle;
pub mod cache;
pub mod checksums;
pub mod download;
pub mod files;
pub mod manifest;
pub mod mirror;
pub mod registry;
pub mod signals;
pub mod source;
pub mod store;

/// Runs file work that may take a while without holding up other tasks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and drops this future next.
        Err(_) => std::future::pending().await,
    }
}
