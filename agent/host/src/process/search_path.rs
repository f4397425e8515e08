//! Where the machine's tools are looked for.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The search path of systemd's services, and not the caller's.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn find(tool: &str) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
    };
    PATH.split(':').map(|directory| Path::new(directory).join(tool)).find(runs)
}
