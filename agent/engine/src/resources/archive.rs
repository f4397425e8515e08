//! The files of a `.tar.gz`. Each has its own entry in the ledger, and is reverted as a file.

use std::path::{Path, PathBuf};

use artifacts::{archive, blocking};
use futures::future::try_join_all;
use model::Result;
use model::ledger::{Applied, Entry, Ledger, Prior};
use model::release::Download;
use model::resource::{Id, Observed, Resource};

use super::context::HostContext;
use super::placement::{self, Placement};

pub async fn observe(context: &HostContext, id: &Id) -> Result<Observed> {
    let paths: Vec<String> = context
        .ledger
        .read(|ledger| ledger.members(id).map(|(member, _)| member.name.clone()).collect());
    let seen = try_join_all(paths.iter().map(|path| placement::observe(Path::new(path)))).await?;
    Ok(Observed::Members(paths.into_iter().zip(seen).collect()))
}

pub async fn apply(
    context: &HostContext,
    resource: &Resource,
    download: &Download,
    folder: &'static str,
    skip: &'static [&'static str],
    directory: &str,
) -> Result<()> {
    let id = resource.id();
    let digest = context.fetch(&id, download).await?;
    let directory = PathBuf::from(directory);
    placement::prepare(context, resource, &directory).await?;
    let source = context.cache.path(&digest);
    let members = blocking(move || archive::stage(&source, folder, skip, &directory)).await?;

    let mut claims = Vec::new();
    let mut changed = Vec::new();
    for member in members {
        let placement = Placement::file(member.staged, member.digest, member.mode);
        let entry = placement.entry(context, resource).await?;
        let is_in_place = entry.prior == Prior::Same;
        claims.push((placement.id(), Entry { part_of: Some(id.clone()), ..entry }));
        if !is_in_place {
            changed.push(placement);
        }
    }
    let whole = Entry {
        digest: Some(digest),
        applied: Some(Applied::Download { url: download.url.clone() }),
        ..Entry::new(resource.component, Prior::Absent)
    };
    let claim = |ledger: &mut Ledger| {
        // Files that this version of the archive lacks stay ours, and are no longer checked.
        for entry in ledger.entries.values_mut() {
            entry.part_of.take_if(|archive| *archive == id);
        }
        ledger.claim(id, whole);
        claims.into_iter().for_each(|(member, entry)| ledger.claim(member, entry));
    };
    context.ledger.update(claim).await?;
    blocking(move || changed.into_iter().try_for_each(Placement::commit)).await
}
