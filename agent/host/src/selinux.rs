//! SELinux's labels on files.

use std::path::Path;

use model::Result;

use crate::process::{self, Command};

/// Does nothing where SELinux is disabled. Paths that do not exist are passed over.
pub async fn restore_labels(paths: &[&str]) -> Result<()> {
    if !Path::new("/sys/fs/selinux/enforce").exists() || process::find("restorecon").is_none() {
        return Ok(());
    }
    let fix = "Correct what it names, and run the command again.";
    Command::new("restorecon", ["-i"].iter().chain(paths))
        .run("cannot set SELinux's labels", fix)
        .await
}
