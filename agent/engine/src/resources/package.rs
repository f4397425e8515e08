//! The distribution's packages. They are installed together, and each has its own entry in the ledger.

use std::collections::BTreeSet;
use std::path::Path;

use artifacts::bundle;
use model::Result;
use model::ledger::{Entry, Ledger, Prior};
use model::plan::Change;
use model::resource::{Id, Kind, Observed, Package, Resource};

use super::context::HostContext;
use super::placement;

pub async fn observe(context: &HostContext, packages: &[Package]) -> Observed {
    Observed::Outstanding(context.packages.missing(packages).await)
}

/// For every kind that needs the package manager. A command waits for a busy one later. The daemon
/// has other repairs to make, and tries again in its next reconcile.
pub async fn preflight(context: &HostContext) -> Result<()> {
    if context.in_daemon || !context.packages.waits_for_lock() {
        return context.packages.check_is_free().await;
    }
    Ok(())
}

/// Other software may have taken the package manager since preflight.
pub async fn wait_for_manager(context: &HostContext) -> Result<()> {
    preflight(context).await?;
    context.packages.wait_until_free().await
}

pub async fn apply(
    context: &HostContext,
    change: &Change,
    resource: &Resource,
    packages: &[Package],
) -> Result<()> {
    preflight(context).await?;
    let missing = context.packages.missing(packages).await;
    let id = |name: &str| Id::new(Kind::Package, name);
    if missing.iter().any(|name| context.entry(&id(name)).is_some()) {
        context.packages.finish_interrupted().await?;
    }
    let claim = |ledger: &mut Ledger| {
        for package in packages.iter().filter(|package| missing.contains(&package.name)) {
            ledger.claim(id(&package.name), Entry::for_resource(resource, prior(package)));
        }
    };
    context.ledger.update(claim).await?;
    let from_bundle = install_bundled(context, &missing).await;
    let rest = context.packages.missing(packages).await;
    if rest.is_empty() {
        return Ok(());
    }
    let mut repository_files = packages.iter().flat_map(|package| &package.repository_files);
    let has_new_repository = repository_files.any(|file| change.after.contains(file));
    // The machine may have been patched since the bundle was made, and may reach a repository now.
    match context.packages.install(&rest, has_new_repository).await {
        Ok(()) => Ok(()),
        Err(problem) => Err(from_bundle.err().unwrap_or(problem)),
    }
}

fn prior(package: &Package) -> Prior {
    match package.conffile {
        Some(path) if Path::new(path).is_file() => Prior::Conffile { path: path.into() },
        _ => Prior::Absent,
    }
}

/// Installs those of the packages that the last bundle has brought.
async fn install_bundled(context: &HostContext, names: &[String]) -> Result<()> {
    let cache = &context.cache;
    let Some(index) = bundle::last_index(cache) else { return Ok(()) };
    let (os, _) = host::detect::platform()?;
    let mut bundled = Vec::new();
    let mut files = BTreeSet::new();
    for name in names {
        if let Some(of_package) = index.files_of(name, &os)
            && of_package.values().all(|digest| cache.holds(digest))
        {
            bundled.push(name.clone());
            files.extend(of_package);
        }
    }
    if bundled.is_empty() {
        return Ok(());
    }
    let files = files.iter().map(|(name, digest)| (name.as_str(), cache.path(digest)));
    context.packages.install_from(&bundled, &Vec::from_iter(files)).await
}

pub async fn revert(context: &HostContext, name: &str, prior: &Prior) -> Result<()> {
    let Prior::Conffile { path } = prior else { return remove(context, name).await };
    let path = Path::new(path);
    let owners = placement::back_up(context, path, placement::observe(path).await?).await?;
    remove(context, name).await?;
    placement::restore(context, path, &owners).await
}

async fn remove(context: &HostContext, name: &str) -> Result<()> {
    if !context.packages.remove(name).await? {
        tracing::warn!("leaving the package {name}, which another one needs");
    }
    Ok(())
}
