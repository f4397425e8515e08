//! Runs a binary that nodegraft carries inside itself. It never touches the disk, so it cannot
//! fall behind the nodegraft that is installed.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use flate2::read::GzDecoder;
use nix::sys::memfd::{MFdFlags, memfd_create};

const SECTION: &str = ".nodegraft.gpu";

pub fn has_gpu_helper() -> bool {
    fs::read(crate::detect::own_binary())
        .is_ok_and(|own| model::elf::section(&own, SECTION).is_some())
}

/// Returns only if the helper cannot take this process over.
pub fn become_gpu_helper(name: &str) -> io::Error {
    match unpack(name) {
        Ok(file) => Command::new(format!("/proc/self/fd/{}", file.as_raw_fd())).arg0(name).exec(),
        Err(error) => error,
    }
}

fn unpack(name: &str) -> io::Result<File> {
    let own = fs::read(crate::detect::own_binary())?;
    let packed = model::elf::section(&own, SECTION).ok_or(io::ErrorKind::NotFound)?;
    // Kernels from 6.3 may want to be told that it will run, and older ones refuse the flag.
    let runnable = MFdFlags::MFD_CLOEXEC | MFdFlags::from_bits_retain(nix::libc::MFD_EXEC);
    let memory =
        memfd_create(name, runnable).or_else(|_| memfd_create(name, MFdFlags::MFD_CLOEXEC));
    let mut file = File::from(memory?);
    io::copy(&mut GzDecoder::new(packed), &mut file).map(|_| file)
}
