//! Images in the container runtime.

use std::path::PathBuf;

use artifacts::registry::{self, RegistryCredentials};
use host::images;
use model::Result;
use model::ledger::Prior;
use model::partition::EcrRegistry;
use model::resource::{Observed, Resource};

use super::context::HostContext;

pub async fn observe(name: &str) -> Observed {
    Observed::present_if(images::has(name).await)
}

/// An image is loaded after the runtime starts, and can be fetched long before.
pub async fn prefetch(context: &HostContext, name: &str) {
    if let Some(ecr) = EcrRegistry::of_image(name) {
        drop(ecr_archive(context, name, &ecr).await);
    }
}

pub async fn apply(
    context: &HostContext,
    resource: &Resource,
    name: &str,
    is_public: bool,
    has_registry_entry: bool,
) -> Result<bool> {
    images::wait_until_serving().await?;
    if images::has(name).await {
        return Ok(false);
    }
    context.claim(resource, Prior::Absent).await?;
    match EcrRegistry::of_image(name) {
        Some(ecr) if has_registry_entry && context.cache.find_named(name).is_none() => {
            pull_from_ecr(context, name, &ecr).await?;
        }
        Some(ecr) => load_from_ecr(context, name, &ecr).await?,
        None => load(context, name, is_public && !has_registry_entry).await?,
    }
    Ok(true)
}

pub async fn revert(name: &str) {
    images::forget(name).await;
}

/// With a copy in the cache, repair needs no network. Only the runtime may have the credentials for
/// an image that is not public.
async fn load(context: &HostContext, name: &str, may_fetch: bool) -> Result<()> {
    let mut archive = context.cache.find_named(name);
    if archive.is_none() && may_fetch {
        archive = fetch(context, name, None).await.ok();
    }
    match archive {
        Some(archive) => images::import(name, &archive).await,
        None => images::pull(name, None).await,
    }
}

async fn load_from_ecr(context: &HostContext, name: &str, ecr: &EcrRegistry) -> Result<()> {
    let direct = async { images::import(name, &ecr_archive(context, name, ecr).await?).await };
    let Err(problem) = direct.await else { return Ok(()) };
    // The runtime may know a mirror.
    tracing::debug!("leaving the pull to containerd: {}", problem.one_line());
    let pulled = pull_from_ecr(context, name, ecr).await;
    pulled.map_err(|_| problem.during(format!("cannot get the pause image {name}")))
}

/// By containerd. A mirror may need no credentials, on a network that gets none.
async fn pull_from_ecr(context: &HostContext, name: &str, ecr: &EcrRegistry) -> Result<()> {
    images::pull(name, credentials(context, ecr).await.ok().as_ref()).await
}

/// From the cache, or else from the registry.
async fn ecr_archive(context: &HostContext, name: &str, ecr: &EcrRegistry) -> Result<PathBuf> {
    let obtain = async || match context.cache.find_named(name) {
        Some(archive) => Ok(archive),
        None => fetch(context, name, Some(&credentials(context, ecr).await?)).await,
    };
    context.pause_archive.get_or_init(obtain).await.clone()
}

async fn fetch(
    context: &HostContext,
    name: &str,
    credentials: Option<&RegistryCredentials>,
) -> Result<PathBuf> {
    registry::fetch(&context.http, &context.cache, name, context.arch, credentials).await
}

async fn credentials(context: &HostContext, ecr: &EcrRegistry) -> Result<RegistryCredentials> {
    Ok(context.access()?.identity.registry_credentials(&ecr.region).await?.0)
}
