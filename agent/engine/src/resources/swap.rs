//! The swap areas in use, and the lines of fstab that would bring them back.

use std::path::{Path, PathBuf};

use artifacts::blocking;
use artifacts::files::{self, Explain};
use host::kernel;
use model::ledger::Prior;
use model::plan::Change;
use model::resource::{Observed, Resource};
use model::{Result, fstab};

use super::context::HostContext;
use super::placement;
use crate::services::cleanup::warn_on_failure;
use crate::state::backups;

fn areas() -> Vec<String> {
    kernel::swap_areas().into_iter().map(|area| area.path).collect()
}

pub fn observe_areas() -> Observed {
    Observed::Outstanding(areas())
}

/// Swapped pages that do not fit in memory would bring the OOM killer.
pub fn preflight(change: &Change) -> Result<()> {
    if change.resource.is_some() { kernel::check_swap_fits() } else { Ok(()) }
}

pub async fn apply_areas(context: &HostContext, resource: &Resource) -> Result<()> {
    context.claim(resource, Prior::Swap { areas: areas() }).await?;
    kernel::swap_off().await
}

pub async fn revert_areas(prior: &Prior) {
    let Prior::Swap { areas } = prior else { return };
    for area in areas {
        warn_on_failure(kernel::swap_on(area).await);
    }
}

pub async fn observe_lines(path: &str) -> Result<Observed> {
    let path = PathBuf::from(path);
    let text = blocking(move || files::read(&path)).await?.unwrap_or_default();
    Ok(Observed::present_if(!fstab::has_swap(&text)))
}

pub async fn apply_lines(context: &HostContext, resource: &Resource, path: &str) -> Result<()> {
    let path = Path::new(path);
    let path = path.canonicalize().or_explain("read", path)?;
    let prior = placement::back_up(context, &path, placement::observe(&path).await?).await?;
    context.claim(resource, prior).await?;
    edit(&path, fstab::disable_swap)
}

pub fn revert_lines(path: &str, prior: &Prior) -> Result<()> {
    let path = Path::new(path);
    edit(path, fstab::restore_swap)?;
    match (prior, path.canonicalize()) {
        (Prior::File { digest, .. }, Ok(path)) => backups::forget(&path, digest),
        _ => Ok(()),
    }
}

/// Others own the file too, so a change starts from what it says now.
fn edit(path: &Path, change: fn(&[u8]) -> Vec<u8>) -> Result<()> {
    let Some(old) = files::read(path)? else { return Ok(()) };
    let new = change(&old);
    if new == old { Ok(()) } else { files::rewrite(path, &new) }
}
