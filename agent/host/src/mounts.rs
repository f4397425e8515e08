//! Lists the mounts, and unmounts pods' volumes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use artifacts::files::Explain;
use model::{Problem, Result, mounts};

use crate::process::Command;

fn mountinfo() -> Result<Vec<u8>> {
    let path = Path::new("/proc/self/mountinfo");
    std::fs::read(path).or_explain("read", path)
}

pub fn points() -> Result<Vec<PathBuf>> {
    Ok(mounts::points(&mountinfo()?))
}

pub fn table() -> Result<Vec<mounts::Mount>> {
    Ok(mounts::parse(&mountinfo()?))
}

/// Fails if a mount remains inside `directory`. None is detached lazily, since its user would go on
/// writing to it.
pub async fn unmount_below(directory: &Path) -> Result<()> {
    let Ok(directory) = directory.canonicalize() else { return Ok(()) };
    let below = || Ok::<_, Problem>(mounts::below(points()?, &directory));
    let run = async |tool, option: &str, point: &Path| {
        let arguments = [option.as_ref(), OsStr::new("--"), point.as_os_str()];
        Command::new(tool, arguments).output().await
    };
    let mut left = below()?;
    while !left.is_empty() {
        // A bind of a shared tree would pass the unmounts on to the host's own mounts in that tree.
        let has_others =
            |point: &PathBuf| left.iter().filter(|other| other.starts_with(point)).nth(1).is_some();
        let mut hidden = Vec::new();
        let mut errors = BTreeMap::new();
        for point in left.iter().rev().filter(|point| has_others(point)) {
            if !run("mount", "--make-rslave", point).await?.succeeded {
                hidden.push(point);
            }
        }
        for point in left.iter().filter(|point| !hidden.iter().any(|top| point.starts_with(top))) {
            let output = run("umount", "--no-canonicalize", point).await?;
            if !output.succeeded {
                errors.insert(point, output.error_message());
            }
        }
        let now = below()?;
        if now.len() >= left.len() {
            // An unmount also fails for a point that an earlier one has taken along.
            let error = now.iter().find_map(|point| errors.remove(point)).unwrap_or_default();
            return Err(Problem::new(
                format!("cannot unmount {}", now[0].display()),
                format!("{} mounts remain under {}; {error}", now.len(), directory.display()),
                "Stop what uses it (`fuser -vm PATH`), then run the command again. No volume has been deleted.",
            ));
        }
        left = now;
    }
    Ok(())
}
