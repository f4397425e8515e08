//! Remembers the digests of large files, and other answers about them, for as long as the kernel
//! says that they have not changed. No process can set a file's change time. The cache ends with the
//! boot, and after a day in case the disk has rotted.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use artifacts::{files, store};
use jiff::{SignedDuration, Timestamp};
use model::Digest;
use serde::{Deserialize, Serialize};

const FILE: &str = "/run/nodegraft/memo.json";
const FORMAT: u32 = 1;
const LIFETIME: SignedDuration = SignedDuration::from_hours(24);
const SHA256: &str = "sha256";
/// Smaller files are as quickly read again.
const LARGE: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Entries {
    since: Timestamp,
    /// By the question and the file's stamp.
    answers: BTreeMap<String, String>,
    #[serde(skip)]
    is_dirty: bool,
}

static ENTRIES: LazyLock<Mutex<Entries>> = LazyLock::new(|| {
    let now = Timestamp::now();
    let saved = store::load::<Entries>(Path::new(FILE), FORMAT).ok().flatten();
    let fresh = saved.filter(|entries| (entries.since..entries.since + LIFETIME).contains(&now));
    fresh.unwrap_or(Entries { since: now, answers: BTreeMap::new(), is_dirty: false }).into()
});

fn entries() -> MutexGuard<'static, Entries> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_large(file: &Metadata) -> bool {
    file.size() > LARGE
}

fn key(question: &str, file: &Metadata) -> Option<String> {
    if !is_large(file) {
        return None;
    }
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    Some(format!("{question} {} {} {} {times:?}", file.dev(), file.ino(), file.size()))
}

fn get(question: &str, file: &Metadata) -> Option<String> {
    let key = key(question, file)?;
    entries().answers.get(&key).cloned()
}

/// `file` is how it looked before it was read.
fn insert(question: &str, file: &Metadata, answer: &str) {
    let Some(key) = key(question, file) else { return };
    let mut entries = entries();
    entries.answers.insert(key, answer.to_owned());
    entries.is_dirty = true;
}

/// A large file that has not changed is not read again.
pub fn digest(path: &Path) -> io::Result<Digest> {
    let meta = path.metadata()?;
    match get(SHA256, &meta).as_deref().and_then(Digest::parse) {
        Some(known) => Ok(known),
        None => files::digest(path).inspect(|digest| insert(SHA256, &meta, digest.as_str())),
    }
}

/// For a file that has just been written.
pub fn record(path: &Path, digest: &Digest) {
    if let Ok(meta) = path.metadata() {
        insert(SHA256, &meta, digest.as_str());
    }
}

/// Asks only if the answer for `file` is not known. No answer is not remembered.
pub(crate) async fn or_ask(
    question: &str,
    file: &Metadata,
    ask: impl Future<Output = Option<String>>,
) -> Option<String> {
    match get(question, file) {
        Some(answer) => Some(answer),
        None => ask.await.inspect(|answer| insert(question, file, answer)),
    }
}

/// The caller holds the converge lock. A failure only costs the next reconcile some time.
pub fn save() {
    let mut entries = entries();
    if std::mem::take(&mut entries.is_dirty) {
        let _ = store::overwrite(Path::new(FILE), FORMAT, &*entries);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_another_release_has_written_is_read_whole() {
        test_support::formats::assert_kept::<super::Entries>("2/run-digests.json");
    }
}
