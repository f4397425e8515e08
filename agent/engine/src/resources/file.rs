//! Puts files in place and takes them away, without ever losing what someone else wrote.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use artifacts::files::{self, Explain, Staged};
use artifacts::{archive, blocking};
use host::images;
use model::ledger::{Entry, Origin};
use model::resource::{Id, Kind, Observed, Resource, Spec};
use model::{Digest, Problem, Result, paths};

use super::context::HostContext;
use super::observe;
use crate::state::{backups, prune};

/// A staged file, and what will be observed once it is committed.
struct Placement {
    staged: Staged,
    result: Observed,
}

impl Placement {
    fn file(staged: Staged, digest: Digest, mode: u32) -> Self {
        Self { staged, result: Observed::File { digest, mode, owner: 0 } }
    }
}

/// Applies a file, a link, a program or an archive.
pub async fn write(context: &HostContext, resource: &Resource, entry: Entry) -> Result<()> {
    let (id, spec) = (resource.id(), resource.spec.clone());
    let fetched = match spec.download() {
        Some(download) => Some(context.fetch(&id, download).await?),
        None => None,
    };
    let source = spec.download().map(|download| download.url.clone()).or(entry.source.clone());
    let directory = match &spec {
        Spec::Archive { directory, .. } => PathBuf::from(directory),
        _ => Path::new(&id.name).parent().map(Path::to_owned).unwrap_or_default(),
    };
    clear_the_way(context, &id)?;
    let directories = files::missing_directories(&directory);
    if !directories.is_empty() {
        let ids = directories.iter().map(|path| Id::new(Kind::Directory, path.to_string_lossy()));
        let made = || Entry::new(resource.component, Origin::Absent);
        context.ledger.update(|ledger| ids.for_each(|id| ledger.claim(id, made()))).await?;
    }
    let cached = fetched.clone().map(|digest| (context.cache.path(&digest), digest));
    let part_of = (id.kind == Kind::Archive).then(|| id.clone());

    let (mut claims, mut changed) = (Vec::new(), Vec::new());
    for Placement { staged, result } in blocking(move || stage(spec, cached)).await? {
        if staged.path() == Path::new(paths::CONTAINERD_CONFIG) {
            images::check_configuration(staged.waiting()).await?;
        }
        let seen = observe::path(staged.path()).await?;
        let origin = if seen == result {
            Origin::Same
        } else {
            back_up(context, staged.path(), seen).await?
        };
        let mut entry = Entry { origin, part_of: part_of.clone(), ..entry.clone() };
        entry.source = source.clone().filter(|_| part_of.is_none());
        if let Observed::File { digest, mode, .. } = result {
            (entry.digest, entry.mode) = (Some(digest), Some(mode));
        }
        let same = entry.origin == Origin::Same;
        let (id, digest) = (Id::file(staged.path().to_string_lossy()), entry.digest.clone());
        claims.push((id, entry));
        changed.extend((!same).then_some((staged, digest)));
    }
    context
        .ledger
        .update(|ledger| {
            let outdated = resource.outdates(ledger);
            ledger.restarts_owed.extend(outdated.into_iter().map(String::from));
            if part_of.is_some() {
                // Files that this version of the archive lacks stay ours, and are no longer checked.
                let earlier = ledger.entries.values_mut().filter(|entry| entry.part_of == part_of);
                earlier.for_each(|entry| entry.part_of = None);
                ledger.claim(id, Entry { digest: fetched, source, restarts: None, ..entry });
            }
            claims.into_iter().for_each(|(id, entry)| ledger.claim(id, entry));
        })
        .await?;
    let commit = |(staged, digest): (Staged, Option<Digest>)| {
        let path = staged.path().to_owned();
        staged
            .commit()
            .map(|()| digest.iter().for_each(|digest| host::digest_cache::record(&path, digest)))
    };
    blocking(move || changed.into_iter().try_for_each(commit)).await
}

/// Where a file has been ours before, what now keeps it out is moved aside.
fn clear_the_way(context: &HostContext, id: &Id) -> Result<()> {
    let ours: Vec<String> = context.ledger.read(|ledger| {
        let own = ledger.entries.get_key_value(id).filter(|_| id.kind == Kind::File);
        own.into_iter().chain(ledger.members(id)).map(|(id, _)| id.name.clone()).collect()
    });
    for path in ours {
        if let Some(obstacle) = host::inspect::obstacle(Path::new(&path))? {
            if obstacle.is_symlink() && !obstacle.exists() {
                return Err(Problem::new(
                    format!("cannot write {path}"),
                    format!("the link {} leads nowhere", obstacle.display()),
                    "Mount the disk that it leads to, or remove the link.",
                ));
            }
            let kept = files::set_aside(&obstacle)?;
            tracing::info!("moved {} out of the way, to {}", obstacle.display(), kept.display());
        }
    }
    Ok(())
}

/// Changes lines in a file that others own too, starting from what it says now.
pub fn edit(path: &Path, change: fn(&[u8]) -> Vec<u8>) -> Result<()> {
    let changed = |text: Vec<u8>| Some(change(&text)).filter(|new| *new != text);
    files::read(path)?.and_then(changed).map_or(Ok(()), |text| files::rewrite(path, &text))
}

fn stage(spec: Spec, cached: Option<(PathBuf, Digest)>) -> Result<Vec<Placement>> {
    let program = |path: &str, source: &Path, digest| {
        Ok(vec![Placement::file(
            Staged::copy(Path::new(path), 0o755, None, source)?,
            digest,
            0o755,
        )])
    };
    match (spec, cached) {
        (Spec::File { path, text, mode }, _) => {
            let staged = Staged::bytes(Path::new(&path), mode, text.expose().as_bytes())?;
            Ok(vec![Placement::file(staged, Digest::of(text.expose()), mode)])
        }
        (Spec::Link { path, target }, _) => Ok(vec![Placement {
            staged: Staged::link(Path::new(&path), &target)?,
            result: Observed::Link(target),
        }]),
        (Spec::Agent { path, digest, source }, _) => {
            program(&path, &source.map_or_else(host::detect::own_binary, PathBuf::from), digest)
        }
        (Spec::Program { path, .. }, Some((source, digest))) => program(&path, &source, digest),
        (Spec::Archive { directory, folder, skip, .. }, Some((source, _))) => {
            let members = archive::stage(&source, folder, skip, Path::new(&directory))?.into_iter();
            Ok(members
                .map(|member| Placement::file(member.staged, member.digest, member.mode))
                .collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// Keeps a copy of what stands at `path`, unless it is what we last wrote there.
pub async fn back_up(context: &HostContext, path: &Path, seen: Observed) -> Result<Origin> {
    let (digest, mode) = match seen {
        Observed::Absent => return Ok(Origin::Absent),
        Observed::Link(target) => return Ok(Origin::Link { target }),
        Observed::File { digest, mode, .. } => (digest, mode),
        _ => {
            return Err(Problem::new(
                format!("cannot replace {}", path.display()),
                "a directory or a special file stands there",
                "Move it away, then run the command again.",
            ));
        }
    };
    let ours = context.ledger.read(|ledger| {
        let entry = ledger.entries.get(&Id::file(path.to_string_lossy()));
        entry.is_some_and(|entry| {
            entry.origin != Origin::Same && entry.digest.as_ref() == Some(&digest)
        })
    });
    if !ours {
        let (source, kept) = (path.to_owned(), digest.clone());
        blocking(move || backups::keep(&source, &kept)).await?;
        // A tool that keeps rewriting a file leaves no healthy pass to prune after.
        prune::old_backups(&context.ledger);
    }
    let meta = path.metadata().or_explain("read", path)?;
    Ok(Origin::File { digest, mode, uid: meta.uid(), gid: meta.gid() })
}

/// Puts back what was at `path` before our first change.
pub async fn restore(context: &HostContext, path: &Path, origin: &Origin) -> Result<()> {
    files::remove(&Staged::name_for(path))?;
    let seen = observe::path(path).await?;
    let leave = |why: &str| {
        tracing::warn!("leaving {} as it is: {why}", path.display());
        Ok(())
    };
    let found = match (origin, &seen) {
        (Origin::Same, _) => return Ok(()),
        (_, Observed::Directory { .. } | Observed::Obstacle) => return leave("it is not our file"),
        (Origin::File { digest, .. }, _) if !backups::path_of(digest).exists() => {
            return leave("the copy of the earlier file is gone");
        }
        _ => back_up(context, path, seen).await?,
    };
    match origin {
        // Our write may never have happened, as to a file that is immutable.
        Origin::File { digest, .. } if found == *origin => backups::returned(path, digest),
        Origin::File { digest, mode, uid, gid } => {
            Staged::copy(path, *mode, Some((*uid, *gid)), &backups::path_of(digest))?.commit()?;
            backups::returned(path, digest)
        }
        Origin::Link { target } => Staged::link(path, target)?.commit(),
        _ => files::remove(path),
    }
}
