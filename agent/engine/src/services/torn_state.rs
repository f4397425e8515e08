//! Sets aside the state files that a crash has torn, so that their service starts again.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use artifacts::files::{self, Explain};
use host::{images, shims};
use model::components::pod_network::CNI_CACHE;
use model::state_file::{Format, NeededBy, RebuildableState};
use model::{Result, paths};

/// The CNI's library writes its files in place, so a newer one may only be unfinished.
const WRITE_TIME: Duration = Duration::from_secs(10);

/// What running containers depend on is left. The service then fails, and `status` quotes its error.
pub async fn set_aside(states: &[RebuildableState]) -> Result<()> {
    for state in states {
        let Some(contents) = contents_if_rebuildable(state).await? else { continue };
        // After a kill in between, the torn file must still be there to be found.
        let is_whole = |path: &&_| {
            let mut held = state.files.iter().zip(&contents);
            held.all(|((file, format), content)| {
                !file.starts_with(path) || content.as_ref().is_none_or(|all| format.is_whole(all))
            })
        };
        let (whole, torn): (Vec<_>, Vec<_>) = state.set_aside.iter().partition(is_whole);
        for path in whole.into_iter().chain(torn).filter(|path| path.exists()) {
            rename(path)?;
        }
    }
    Ok(())
}

/// containerd opens its snapshotter's database only for the first container, and so runs with a torn one.
pub async fn any_is_rebuildable(states: &[RebuildableState]) -> bool {
    for state in states {
        if matches!(contents_if_rebuildable(state).await, Ok(Some(_))) {
            return true;
        }
    }
    false
}

/// `None` unless the state is torn, and nobody would lose by a fresh start.
async fn contents_if_rebuildable(state: &RebuildableState) -> Result<Option<Vec<Option<Vec<u8>>>>> {
    let contents = state.files.iter().map(|(path, format)| read(path, *format));
    // A file that the disk cannot read is not known to be torn.
    let Ok(contents) = contents.collect::<io::Result<Vec<_>>>() else { return Ok(None) };
    if !state.is_torn(&contents) || is_in_use(&state.needed_by).await? {
        return Ok(None);
    }
    Ok(Some(contents))
}

fn read(path: &Path, format: Format) -> io::Result<Option<Vec<u8>>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let mut content = Vec::new();
    File::open(path)?.take(format.bytes_to_read()).read_to_end(&mut content)?;
    Ok(Some(content))
}

async fn is_in_use(needed_by: &NeededBy) -> Result<bool> {
    match needed_by {
        NeededBy::Nobody => Ok(false),
        NeededBy::RunningPods => images::any_pod_runs().await,
        NeededBy::AnyContainer { root } => {
            Ok(!shims::of_pods().is_empty() || !images::other_users(root).await.is_empty())
        }
    }
}

fn rename(path: &Path) -> Result<()> {
    let mut aside = path.as_os_str().to_owned();
    aside.push(paths::TORN_SUFFIX);
    // The owner may still want what an earlier directory holds.
    while Path::new(&aside).is_dir() {
        aside.push(paths::TORN_SUFFIX);
    }
    fs::rename(path, &aside).or_explain("set aside", path)?;
    tracing::warn!("{} belongs to torn state, and is now {}", path.display(), aside.display());
    Ok(())
}

/// containerd 1 cannot remove a pod whose cached CNI result is torn, and does without a missing one.
pub fn remove_torn_cni_results() -> Result<()> {
    for path in files::list(Path::new(CNI_CACHE)) {
        let written = path.metadata().and_then(|file| file.modified());
        // A clock that has started in the past puts it in the future.
        let is_finished = written.is_ok_and(|at| !at.elapsed().is_ok_and(|age| age < WRITE_TIME));
        if is_finished && fs::read(&path).is_ok_and(|content| !Format::Json.is_whole(&content)) {
            files::remove(&path)?;
            tracing::warn!("removed {}, which was torn", path.display());
        }
    }
    Ok(())
}
