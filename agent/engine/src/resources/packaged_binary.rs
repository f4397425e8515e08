//! Binaries that belong to a package. The package manager says what is right, and a copy in the cache
//! puts that back with no network. They are the package's, so there is nothing to revert.

use std::path::PathBuf;

use artifacts::blocking;
use artifacts::files::Staged;
use host::packages::Installed;
use model::ledger::{Applied, Entry, Prior};
use model::resource::{Id, Observed, Resource};
use model::{Digest, Problem, Result};

use super::context::HostContext;
use super::{package, placement};
use crate::state::prune;

const MODE: u32 = 0o755;

/// Compares with the ledger's digest, and so needs no word from the package manager.
pub async fn observe(context: &HostContext, id: &Id) -> Result<Observed> {
    let Some(entry) = context.entry(id) else { return Ok(Observed::Absent) };
    // No package has the path, or its owner has changed the file.
    let Some(recorded) = entry.digest else { return Ok(Observed::Present) };
    let seen = placement::observe(id.name.as_ref()).await?;
    Ok(Observed::present_if(executable_digest(&seen) == Some(&recorded)))
}

/// Says whether the binary had to be put back. One that its package has changed is only recorded.
pub async fn apply(context: &HostContext, resource: &Resource) -> Result<bool> {
    let id = resource.id();
    let path = PathBuf::from(&id.name);
    let cache = context.cache.clone();
    let mut entry = Entry::for_resource(resource, Prior::Same);
    package::wait_for_manager(context).await?;
    let package = context.packages.owner(&id.name).await;
    let seen = placement::observe(&path).await?;
    let package = match package {
        Some(package) if !matches!(seen, Observed::Link(_)) => package,
        _ => return record(context, &id, entry).await,
    };
    let of_package = Applied::PackagedFile { package: package.to_string() };

    if let Some(digest) = executable_digest(&seen).cloned()
        && context.packages.is_intact(&package, &id.name).await
    {
        entry.digest = Some(digest.clone());
        entry.applied = Some(of_package);
        blocking(move || cache.keep(&path, &digest)).await?;
        return record(context, &id, entry).await;
    }

    let earlier = context.entry(&id);
    // What its owner had changed before there was a copy is the owner's to keep.
    if earlier.is_none() && matches!(seen, Observed::File { .. }) {
        return record(context, &id, entry).await;
    }
    let same_version = earlier.filter(|earlier| earlier.applied.as_ref() == Some(&of_package));
    let copy = same_version.and_then(|earlier| earlier.digest).filter(|digest| cache.holds(digest));
    let copy = copy.ok_or_else(|| no_copy(context, &id, &package))?;
    placement::back_up(context, &path, seen).await?;
    blocking(move || Staged::copy(&path, MODE, None, &cache.path(&copy))?.commit()).await?;
    Ok(true)
}

fn executable_digest(seen: &Observed) -> Option<&Digest> {
    match seen {
        Observed::File { digest, mode, .. } if mode & 0o100 != 0 => Some(digest),
        _ => None,
    }
}

async fn record(context: &HostContext, id: &Id, entry: Entry) -> Result<bool> {
    let earlier = context.entry(id).and_then(|entry| entry.digest);
    context.ledger.update(|ledger| ledger.claim(id.clone(), entry)).await?;
    if let Some(digest) = earlier {
        prune::superseded(&context.cache, &context.ledger, &digest);
    }
    Ok(false)
}

fn no_copy(context: &HostContext, id: &Id, package: &Installed) -> Problem {
    Problem::new(
        format!("{} is missing or damaged", id.name),
        format!("it belongs to the package {package}, and nodegraft has no copy of that version"),
        format!("Run `{}`.", context.packages.reinstall_command(package)),
    )
}
