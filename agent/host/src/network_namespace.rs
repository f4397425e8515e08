//! A network namespace that this process holds open.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};

/// containerd takes the second with `netns_mounts_under_state_dir`.
const DIRECTORIES: [&str; 2] = ["/run/netns", "/run/containerd/io.containerd.grpc.v1.cri/netns"];

pub struct NetworkNamespace(File);

impl NetworkNamespace {
    /// It has no name, so the kernel destroys it when this process lets go of it.
    pub fn new() -> io::Result<Self> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            File::open("/proc/thread-self/ns/net").map(Self)
        })
    }

    /// The pods' are among them.
    pub fn named() -> impl Iterator<Item = Self> {
        let paths =
            DIRECTORIES.into_iter().flat_map(|path| artifacts::files::list(Path::new(path)));
        paths.filter_map(|path| File::open(path).ok().map(Self))
    }

    /// For other processes to open.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// A socket that `work` opens stays in the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        on_own_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
