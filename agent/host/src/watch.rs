//! Reports when files change, and when systemd starts or stops a unit.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use model::{Problem, Result};
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};

/// As the last part of a path, every entry of its directory.
pub const ANY: &str = "*";

/// systemd keeps this link for as long as the unit runs.
pub fn invocation_link(unit: &str) -> PathBuf {
    format!("/run/systemd/units/invocation:{unit}").into()
}

type Names = BTreeMap<WatchDescriptor, BTreeSet<OsString>>;

pub struct Watcher {
    inotify: Arc<Inotify>,
    names: Arc<Mutex<Names>>,
}

impl Watcher {
    /// `changed` is called on a thread of its own.
    pub fn new(changed: impl Fn() + Send + 'static) -> Result<Self> {
        let failed = |cause: String| {
            Problem::new(
                "cannot watch files",
                cause,
                "Raise the sysctl fs.inotify.max_user_instances.",
            )
        };
        let inotify =
            Inotify::init(InitFlags::IN_CLOEXEC).map_err(|error| failed(error.to_string()))?;
        let watcher = Self { inotify: inotify.into(), names: Arc::default() };
        let inotify = watcher.inotify.clone();
        let names = watcher.names.clone();
        let listen = move || {
            while let read @ (Ok(_) | Err(Errno::EINTR)) = inotify.read_events() {
                let names = names.lock().unwrap_or_else(PoisonError::into_inner);
                if read.iter().flatten().any(|event| matters(&names, event)) {
                    changed();
                }
            }
        };
        let thread = std::thread::Builder::new().name("watch".into()).spawn(listen);
        thread.map(|_| watcher).map_err(|error| failed(error.to_string()))
    }

    /// Replaces the paths that are watched. Each is watched from every directory above it, since
    /// any of those may be moved or may not exist yet.
    pub fn follow(&self, paths: &[PathBuf]) {
        let changes = AddWatchFlags::IN_ATTRIB
            | AddWatchFlags::IN_CLOSE_WRITE
            | AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE;
        let steps: BTreeSet<&Path> = paths.iter().flat_map(|path| path.ancestors()).collect();
        let mut names = self.names.lock().unwrap_or_else(PoisonError::into_inner);
        names.clear();
        for (directory, name) in steps.iter().filter_map(|step| step.parent().zip(step.file_name()))
        {
            if let Ok(watch) = self.inotify.add_watch(directory, changes) {
                names.entry(watch).or_default().insert(name.to_owned());
            }
        }
    }
}

fn matters(names: &Names, event: &InotifyEvent) -> bool {
    names.get(&event.wd).zip(event.name.as_ref()).is_some_and(|(names, name)| {
        let hidden = name.as_encoded_bytes().starts_with(b".");
        names.contains(name) || (names.contains(&OsString::from(ANY)) && !hidden)
    })
}
