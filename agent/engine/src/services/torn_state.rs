//! Sets aside the state files that a crash has torn, so that their service starts again.

use std::fs;
use std::path::Path;

use artifacts::files::{self, Explain};
use model::state_file::RebuildableState;
use model::{Result, paths};

/// What running pods depend on is left. The service then fails, and `status` quotes its error.
pub async fn set_aside(states: &[RebuildableState]) -> Result<()> {
    for state in states {
        let contents = state.files.iter().map(|(path, _)| files::read(path));
        // A file that the disk cannot read is not known to be torn.
        let Ok(contents) = contents.collect::<Result<Vec<_>>>() else { continue };
        if !state.is_torn(&contents)
            || (state.matters_to_running_pods && host::images::any_pod_runs().await?)
        {
            continue;
        }
        for (path, _) in state.files.iter().filter(|(path, _)| path.exists()) {
            rename(path)?;
        }
    }
    Ok(())
}

fn rename(path: &Path) -> Result<()> {
    let mut aside = path.as_os_str().to_owned();
    aside.push(paths::TORN_SUFFIX);
    fs::rename(path, &aside).or_explain("set aside", path)?;
    tracing::warn!("{} was torn, and is now {}", path.display(), aside.display());
    Ok(())
}
