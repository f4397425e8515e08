//! Locks between nodegraft's processes. The kernel frees one when its holder dies.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use artifacts::files::{self, Explain};
use model::Result;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::progress;

/// How often a holder shows its progress, and a waiter looks for that.
const HEARTBEAT: Duration = Duration::from_secs(5);

pub struct Lock {
    file: File,
    heartbeat: Option<JoinHandle<()>>,
}

impl Lock {
    /// Waits for the lock. If it is taken, `waiting` is first given its holder's description.
    ///
    /// The holder's progress counts as the waiter's, so only one that hangs makes the waiter look stuck.
    pub async fn acquire(path: &Path, holder: &str, waiting: impl FnOnce(&str)) -> Result<Self> {
        if let Some(lock) = Self::if_free(path, holder)? {
            return Ok(lock.with_heartbeat());
        }
        let file = open(path)?;
        let other = std::fs::read_to_string(path).unwrap_or_default();
        waiting(if other.is_empty() { "another nodegraft" } else { &other });
        let file = tokio::select! {
            locked = artifacts::blocking(move || file.lock().map(|()| file)) => locked,
            never = follow_heartbeat(path) => match never {},
        };
        Ok(Self::held(file.or_explain("lock", path)?, holder).with_heartbeat())
    }

    /// Touches the file whenever this process has made progress.
    fn with_heartbeat(mut self) -> Self {
        let Ok(file) = self.file.try_clone() else { return self };
        let mut shown = progress::count();
        self.heartbeat = Some(tokio::spawn(async move {
            loop {
                sleep(HEARTBEAT).await;
                if shown != progress::count() {
                    shown = progress::count();
                    let _ = file.set_modified(SystemTime::now());
                }
            }
        }));
        self
    }

    pub fn if_free(path: &Path, holder: &str) -> Result<Option<Self>> {
        let file = open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self::held(file, holder))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(files::problem("lock", path, &error)),
        }
    }

    /// Should this process be killed, the commands that it has started from now on keep the lock
    /// until they end.
    pub fn share_with_children(&self) -> std::io::Result<()> {
        Ok(fcntl(&self.file, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
    }

    fn held(file: File, holder: &str) -> Self {
        // The description is a courtesy, and a full disk must not keep anyone from the lock.
        let description = format!("{holder} (process {})", std::process::id());
        let _ = file.set_len(0).and_then(|()| file.write_all_at(description.as_bytes(), 0));
        Self { file, heartbeat: None }
    }
}

async fn follow_heartbeat(path: &Path) -> std::convert::Infallible {
    let touched = || path.metadata().and_then(|meta| meta.modified()).ok();
    let mut last = touched();
    loop {
        sleep(HEARTBEAT).await;
        if last != touched() {
            last = touched();
            progress::note();
        }
    }
}

fn open(path: &Path) -> Result<File> {
    if let Some(directory) = path.parent() {
        files::make_directory(directory, 0o700)?;
    }
    let mut options = OpenOptions::new();
    let file = options.write(true).create(true).truncate(false).mode(0o600).open(path);
    file.or_explain("open the lock", path)
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(heartbeat) = &self.heartbeat {
            heartbeat.abort();
        }
        let _ = self.file.set_len(0);
        // Closing is not enough while another thread's child, forked a moment ago, has a copy.
        let _ = self.file.unlock();
    }
}
