//! Locks between nodegraft's processes. The kernel frees one when its holder dies.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use model::Result;

use crate::files::{self, Explain};

pub struct Lock(File);

impl Lock {
    /// Waits for the lock. If it is taken, `waiting` first hears how its holder describes itself.
    pub async fn acquire(path: &Path, holder: &str, waiting: impl FnOnce(&str)) -> Result<Self> {
        if let Some(directory) = path.parent() {
            files::make_directory(directory, 0o700)?;
        }
        let mut options = OpenOptions::new();
        let file =
            options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        let file = file.or_explain("open the lock", path)?;
        let file = match file.try_lock() {
            Ok(()) => file,
            Err(TryLockError::Error(error)) => return Err(files::problem("lock", path, &error)),
            Err(TryLockError::WouldBlock) => {
                let other = std::fs::read_to_string(path).unwrap_or_default();
                waiting(if other.is_empty() { "another nodegraft" } else { &other });
                crate::blocking(move || file.lock().map(|()| file))
                    .await
                    .or_explain("lock", path)?
            }
        };
        // The description is a courtesy, and a full disk must not keep anyone from the lock.
        let description = format!("{holder} (process {})", std::process::id());
        let _ = file.set_len(0).and_then(|()| file.write_all_at(description.as_bytes(), 0));
        Ok(Self(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.set_len(0);
    }
}
