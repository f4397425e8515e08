//! Puts files in place and takes them away, without ever losing what someone else wrote. The kinds
//! that write files share this.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use artifacts::blocking;
use artifacts::files::{self, Explain, Staged};
use host::{digest_cache, inspect, mounts};
use model::ledger::{Entry, Prior};
use model::resource::{Id, Kind, Observed, Resource};
use model::{Digest, Problem, Result};

use super::context::HostContext;
use crate::state::{backups, prune};

/// A staged file, and what will be observed once it is committed.
pub(super) struct Placement {
    pub staged: Staged,
    result: Observed,
}

impl Placement {
    pub fn file(staged: Staged, digest: Digest, mode: u32) -> Self {
        Self { staged, result: Observed::File { digest, mode, owner: 0 } }
    }

    pub fn link(path: &Path, target: String) -> Result<Self> {
        Ok(Self { staged: Staged::link(path, &target)?, result: Observed::Link(target) })
    }

    pub fn id(&self) -> Id {
        Id::file(self.staged.path().to_string_lossy())
    }

    /// Backs up what the file would replace, and gives the entry to claim before the commit. With
    /// [`Prior::Same`] there is nothing to commit.
    pub async fn entry(&self, context: &HostContext, resource: &Resource) -> Result<Entry> {
        let path = self.staged.path();
        let seen = observe(path).await?;
        let prior =
            if seen == self.result { Prior::Same } else { back_up(context, path, seen).await? };
        let mut entry = Entry::for_resource(resource, prior);
        if let Observed::File { digest, mode, .. } = &self.result {
            entry.digest = Some(digest.clone());
            entry.mode = Some(*mode);
        }
        Ok(entry)
    }

    /// Blocks until the file is on the disk.
    pub fn commit(self) -> Result<()> {
        let path = self.staged.path().to_owned();
        self.staged.commit()?;
        if let Observed::File { digest, .. } = &self.result {
            digest_cache::record(&path, digest);
        }
        Ok(())
    }
}

/// On another thread, since even a `stat` never returns from a dead network file system.
pub async fn observe(path: &Path) -> Result<Observed> {
    let path = path.to_owned();
    blocking(move || inspect::observe(&path)).await
}

/// Makes room for the resource's files, and claims the directories that staging them will create.
pub(super) async fn prepare(
    context: &HostContext,
    resource: &Resource,
    directory: &Path,
) -> Result<()> {
    move_obstacles(context, &resource.id())?;
    let missing = files::missing_directories(directory);
    if missing.is_empty() {
        return Ok(());
    }
    let ids = missing.iter().map(|path| Id::new(Kind::Directory, path.to_string_lossy()));
    let entry = Entry::new(resource.component, Prior::Absent);
    context.ledger.update(|ledger| ids.for_each(|id| ledger.claim(id, entry.clone()))).await
}

/// Where a file has been ours before, what now keeps it out is moved aside.
fn move_obstacles(context: &HostContext, id: &Id) -> Result<()> {
    let ours: Vec<String> = context.ledger.read(|ledger| {
        if id.kind == Kind::File && ledger.entries.contains_key(id) {
            return vec![id.name.clone()];
        }
        ledger.members(id).map(|(member, _)| member.name.clone()).collect()
    });
    for path in ours {
        let Some(obstacle) = inspect::obstacle(Path::new(&path))? else { continue };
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
    Ok(())
}

/// Keeps a backup of what stands at `path`, unless it is what we last wrote there.
pub(super) async fn back_up(context: &HostContext, path: &Path, seen: Observed) -> Result<Prior> {
    let (digest, mode) = match seen {
        Observed::Absent => return Ok(Prior::Absent),
        Observed::Link(target) => return Ok(Prior::Link { target }),
        Observed::File { digest, mode, .. } => (digest, mode),
        _ => {
            return Err(Problem::new(
                format!("cannot replace {}", path.display()),
                "a directory or a special file stands there",
                "Move it away, then run the command again.",
            ));
        }
    };
    if !is_our_write(context, path, &digest) {
        let source = path.to_owned();
        let kept = digest.clone();
        blocking(move || backups::keep(&source, &kept)).await?;
        // A tool that keeps rewriting a file leaves no healthy reconcile to prune after.
        prune::old_backups(&context.ledger);
    }
    let meta = path.metadata().or_explain("read", path)?;
    Ok(Prior::File { digest, mode, uid: meta.uid(), gid: meta.gid() })
}

/// Whether a file with this digest is what we last wrote at `path`.
pub(super) fn is_our_write(context: &HostContext, path: &Path, digest: &Digest) -> bool {
    let entry = context.entry(&Id::file(path.to_string_lossy()));
    entry.is_some_and(|entry| entry.prior != Prior::Same && entry.digest.as_ref() == Some(digest))
}

/// Puts back what was at `path` before our first change.
pub(super) async fn restore(context: &HostContext, path: &Path, prior: &Prior) -> Result<()> {
    files::remove(&Staged::name_for(path))?;
    let seen = observe(path).await?;
    let leave = |why: &str| {
        tracing::warn!("leaving {} as it is: {why}", path.display());
        Ok(())
    };
    let found = match (prior, &seen) {
        (Prior::Same, _) => return Ok(()),
        (_, Observed::Directory { .. } | Observed::Obstacle) => return leave("it is not our file"),
        (Prior::File { digest, .. }, _) if !backups::path_of(digest).exists() => {
            return leave("the copy of the earlier file is gone");
        }
        _ => back_up(context, path, seen).await?,
    };
    match prior {
        // Our write may never have happened, as to a file that is immutable.
        Prior::File { digest, .. } if found == *prior => backups::forget(path, digest),
        Prior::File { digest, mode, uid, gid } => {
            Staged::copy(path, *mode, Some((*uid, *gid)), &backups::path_of(digest))?.commit()?;
            backups::forget(path, digest)
        }
        Prior::Link { target } => Staged::link(path, target)?.commit(),
        _ => files::remove(path),
    }
}

/// Whether something has been mounted on the path, or on a directory that we made above it, which
/// is then logged. What shows there now is not what we wrote.
pub(super) fn is_left_behind_mount(context: &HostContext, path: &Path) -> Result<bool> {
    let is_ours =
        |point: &Path| context.entry(&Id::new(Kind::Directory, point.to_string_lossy())).is_some();
    let is_covered = mounts::points()?
        .iter()
        .any(|point| point == path || (path.starts_with(point) && is_ours(point)));
    if is_covered {
        tracing::warn!("leaving {}, which is behind a mount", path.display());
    }
    Ok(is_covered)
}
