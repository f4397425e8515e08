//! Deletes a directory tree without ever leaving its mount or following a link.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use model::Result;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use artifacts::files::Explain;

/// Each level holds a descriptor. What lies deeper stays.
const MAX_DEPTH: usize = 256;

/// Says whether `path` is gone. A mount point stays with all that is in it, `path` itself included.
pub fn remove(path: &Path) -> Result<bool> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(false) };
    let work = || {
        let parent = File::open(parent)?;
        remove_at(&parent, &CString::new(name.as_bytes())?, &mount_id(&parent)?, 0)
    };
    match work() {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !parent.exists() => Ok(true),
        result => result.or_explain("remove", path),
    }
}

/// Removes the entries of `directory` that are `chosen` by name, and then the directory if that
/// leaves it empty. The directory may be a disk of its own.
pub fn clear(directory: &Path, chosen: impl Fn(&str) -> bool) -> Result<()> {
    for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
        if chosen(&entry.file_name().to_string_lossy()) && !remove(&entry.path())? {
            tracing::warn!("leaving {}, which holds a mount", entry.path().display());
        }
    }
    remove_if_empty(directory);
    Ok(())
}

pub fn remove_if_empty(directory: &Path) {
    let _ = std::fs::remove_dir(directory);
}

/// A bind mount shares its device number with the disk that it comes from, but never this.
fn mount_id(descriptor: impl AsFd) -> io::Result<String> {
    let facts =
        std::fs::read_to_string(format!("/proc/self/fdinfo/{}", descriptor.as_fd().as_raw_fd()))?;
    let id = facts.lines().find_map(|line| line.strip_prefix("mnt_id:"));
    id.map(str::to_owned).ok_or_else(|| io::Error::other("the kernel does not tell mounts apart"))
}

fn remove_at(parent: &dyn AsFd, name: &CStr, mount: &str, depth: usize) -> io::Result<bool> {
    let unlink = |flag| match unlinkat(parent, name, flag) {
        Ok(()) | Err(Errno::ENOENT) => Ok(true),
        Err(Errno::EBUSY) => Ok(false),
        Err(errno) => Err(errno),
    };
    match unlink(UnlinkatFlags::NoRemoveDir) {
        Err(Errno::EISDIR) => {}
        result => return Ok(result?),
    }
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let mut directory = Dir::openat(parent, name, flags, Mode::empty())?;
    if depth == MAX_DEPTH || mount_id(&directory)? != mount {
        return Ok(false);
    }
    let names: Vec<CString> =
        directory.iter().map(|entry| Ok(entry?.file_name().into())).collect::<io::Result<_>>()?;
    let mut empty = true;
    for name in names.iter().filter(|name| ![c".", c".."].contains(&name.as_c_str())) {
        empty &= remove_at(&directory, name, mount, depth + 1)?;
    }
    Ok(empty && unlink(UnlinkatFlags::RemoveDir)?)
}
