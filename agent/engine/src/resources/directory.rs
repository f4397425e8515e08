//! The directories that we have made for our files.

use std::path::Path;

use artifacts::files;
use host::remove_tree;
use model::resource::Observed;
use model::{Result, paths};

use super::context::HostContext;
use super::placement;

pub async fn observe(path: &str) -> Result<Observed> {
    placement::observe(Path::new(path)).await
}

/// The first file that needs a directory creates it.
pub fn apply(path: &str, mode: u32) -> Result<()> {
    files::set_mode(Path::new(path), mode)
}

/// One that holds anything but our staged files stays.
pub fn revert(context: &HostContext, path: &str) -> Result<()> {
    let path = Path::new(path);
    if placement::is_left_behind_mount(context, path)? {
        return Ok(());
    }
    remove_tree::clear(path, |name| name.ends_with(paths::STAGED_SUFFIX))
}
