//! Programs that belong to a package. The package manager says what is right, and a copy in the cache
//! puts that back with no network. The ledger has the copy's digest, and its package as the source.

use std::path::Path;

use artifacts::blocking;
use artifacts::files::Staged;
use model::ledger::{Entry, Origin};
use model::resource::{Id, Observed};
use model::{Problem, Result};

use super::context::HostContext;
use super::{file, observe};
use crate::state::prune;

const MODE: u32 = 0o755;

fn recorded(context: &HostContext, id: &Id) -> Option<Entry> {
    context.ledger.read(|ledger| ledger.entries.get(id).cloned())
}

/// Needs no word from the package manager.
pub async fn is_as_recorded(context: &HostContext, id: &Id) -> Result<bool> {
    Ok(match recorded(context, id).map(|entry| entry.digest) {
        None => false,
        Some(None) => true,
        Some(Some(kept)) => matches!(observe::path(Path::new(&id.name)).await?,
            Observed::File { digest, mode, .. } if digest == kept && mode & 0o100 != 0),
    })
}

/// Says whether the program had to be put back. One that its package has changed is only noted.
pub async fn mend(context: &HostContext, id: &Id, component: &str) -> Result<bool> {
    let (path, cache) = (Path::new(&id.name).to_owned(), context.cache.clone());
    let mut entry = Entry::new(component, Origin::Same);
    context.packages.wait_until_free().await?;
    let (package, seen) = (context.packages.owner(&id.name).await, observe::path(&path).await?);
    match (package, &seen) {
        (None, _) | (_, Observed::Link(_)) => {}
        (Some(package), Observed::File { digest, mode, .. })
            if mode & 0o100 != 0 && context.packages.is_intact(&package, &id.name).await =>
        {
            let kept = digest.clone();
            blocking(move || cache.keep(&path, &kept)).await?;
            (entry.digest, entry.source) = (Some(digest.clone()), Some(package.to_string()));
        }
        (Some(package), _) => {
            let same_version =
                recorded(context, id).filter(|one| one.source == Some(package.to_string()));
            let copy = same_version.and_then(|one| one.digest).filter(|digest| cache.holds(digest));
            let Some(copy) = copy else {
                // What its owner had changed before there was a copy is the owner's to keep.
                if matches!(seen, Observed::File { .. }) && recorded(context, id).is_none() {
                    return note(context, id, entry).await;
                }
                return Err(Problem::new(
                    format!("{} is missing or damaged", id.name),
                    format!(
                        "it belongs to the package {package}, and nodegraft has no copy of that version"
                    ),
                    format!("Run `{}`.", context.packages.reinstall_command(&package)),
                ));
            };
            file::back_up(context, &path, seen).await?;
            blocking(move || Staged::copy(&path, MODE, None, &cache.path(&copy))?.commit()).await?;
            return Ok(true);
        }
    }
    note(context, id, entry).await
}

async fn note(context: &HostContext, id: &Id, entry: Entry) -> Result<bool> {
    let earlier = recorded(context, id).and_then(|entry| entry.digest);
    context.ledger.update(|ledger| ledger.claim(id.clone(), entry)).await?;
    if let Some(digest) = earlier {
        prune::superseded(&context.cache, &context.ledger, &digest);
    }
    Ok(false)
}
