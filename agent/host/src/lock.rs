//! Locks between nodegraft's processes. The kernel frees one when its holder dies.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use model::Result;

use artifacts::files::{self, Explain};

pub struct Lock(File);

impl Lock {
    /// Waits for the lock. If it is taken, `waiting` is first given its holder's description.
    pub async fn acquire(path: &Path, holder: &str, waiting: impl FnOnce(&str)) -> Result<Self> {
        if let Some(lock) = Self::if_free(path, holder)? {
            return Ok(lock);
        }
        let file = open(path)?;
        let other = std::fs::read_to_string(path).unwrap_or_default();
        waiting(if other.is_empty() { "another nodegraft" } else { &other });
        let file = artifacts::blocking(move || file.lock().map(|()| file)).await;
        Ok(Self::held(file.or_explain("lock", path)?, holder))
    }

    pub fn if_free(path: &Path, holder: &str) -> Result<Option<Self>> {
        let file = open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self::held(file, holder))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(files::problem("lock", path, &error)),
        }
    }

    fn held(file: File, holder: &str) -> Self {
        // The description is a courtesy, and a full disk must not keep anyone from the lock.
        let description = format!("{holder} (process {})", std::process::id());
        let _ = file.set_len(0).and_then(|()| file.write_all_at(description.as_bytes(), 0));
        Self(file)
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
        let _ = self.0.set_len(0);
        // Closing is not enough while another thread's child, forked a moment ago, has a copy.
        let _ = self.0.unlock();
    }
}
