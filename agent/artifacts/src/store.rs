//! State files: JSON, readable by root alone, each with a `format` number.

use std::path::Path;

use model::{Problem, Result};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::files;

/// What a state file turned out to hold.
pub enum Stored<T> {
    Missing,
    Damaged(Problem),
    /// Whole, and with fields or values that this nodegraft does not know.
    UnknownSchema(Problem),
    Found(T),
}

/// Fails for a file that a newer nodegraft wrote, which must be neither used nor replaced.
pub fn inspect<T: DeserializeOwned>(path: &Path, format: u32) -> Result<Stored<T>> {
    let Some(bytes) = files::read(path)? else { return Ok(Stored::Missing) };
    let what = || format!("cannot use {}", path.display());
    let value: Option<Value> = serde_json::from_slice(&bytes).ok();
    let found = value.as_ref().and_then(|value| value["format"].as_u64());
    if let Some(found) = found.filter(|&found| found > format.into()) {
        return Err(Problem::new(
            what(),
            format!("it has format {found}, and this nodegraft reads up to format {format}"),
            "Run the newer nodegraft that wrote it.",
        ));
    }
    // The parser's own message is left out, because it can quote a key.
    Ok(match value.zip(found).map(|(value, _)| serde_json::from_value(value)) {
        Some(Ok(state)) => Stored::Found(state),
        Some(Err(_)) => Stored::UnknownSchema(Problem::new(
            what(),
            "it is damaged, or a newer nodegraft wrote it",
            "Run the newer one, or restore the file from a backup, or move it away and run `nodegraft init`.",
        )),
        None => Stored::Damaged(Problem::new(
            what(),
            "it is damaged",
            "Restore it from a backup, or move it away and run `nodegraft init`.",
        )),
    })
}

pub fn load<T: DeserializeOwned>(path: &Path, format: u32) -> Result<Option<T>> {
    match inspect(path, format)? {
        Stored::Missing => Ok(None),
        Stored::Damaged(problem) | Stored::UnknownSchema(problem) => Err(problem),
        Stored::Found(state) => Ok(Some(state)),
    }
}

/// Leaves a file of a newer format as it is, and fails.
pub fn save<T: Serialize>(path: &Path, format: u32, state: &T) -> Result<()> {
    if path.is_file() {
        inspect::<IgnoredAny>(path, format)?;
    }
    overwrite(path, format, state)
}

/// For caches, and for a file that the caller has inspected under a lock.
pub fn overwrite<T: Serialize>(path: &Path, format: u32, state: &T) -> Result<()> {
    let json = serde_json::to_vec_pretty(&Versioned { format, state });
    files::write(path, 0o600, &json.expect("state is a struct with text keys"))
}

/// For a file that indentation would make several times as large.
pub fn encode_compact<T: Serialize>(format: u32, state: &T) -> Vec<u8> {
    serde_json::to_vec(&Versioned { format, state }).expect("state is a struct with text keys")
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    state: &'a T,
}
