//! Replacing files, in a scratch directory.
#![allow(clippy::unwrap_used)]

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use nodegraft_artifacts::files::{self, Staged};
use nodegraft_artifacts::store;

fn names(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file");
    fs::write(&path, "old").unwrap();
    let result = Staged::file(&path, 0o644, |file| {
        file.write_all(b"half")?;
        Err::<(), _>(io::ErrorKind::StorageFull.into())
    });
    assert!(result.err().unwrap().cause.contains("disk is full"));
    assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    assert_eq!(names(directory.path()), ["file"]);
}

#[test]
fn our_own_file_replaces_a_link_and_spares_its_target() {
    let directory = tempfile::tempdir().unwrap();
    let link = directory.path().join("link");
    let target = directory.path().join("target");
    fs::write(&target, "theirs").unwrap();
    symlink(&target, &link).unwrap();
    files::write(&link, 0o600, b"ours").unwrap();
    assert_eq!(fs::read_to_string(&target).unwrap(), "theirs");
    assert_eq!(fs::read_to_string(&link).unwrap(), "ours");
}

#[test]
fn a_shared_file_keeps_its_link_and_mode() {
    let directory = tempfile::tempdir().unwrap();
    let link = directory.path().join("link");
    let target = directory.path().join("target");
    fs::write(&target, "before").unwrap();
    fs::set_permissions(&target, Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();
    files::rewrite(&link, b"after").unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::read_to_string(&target).unwrap(), "after");
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn a_file_of_a_newer_format_is_neither_used_nor_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("state");
    let state = serde_json::json!({"key": "old"});
    store::save(&path, 2, &state).unwrap();
    let before = fs::read(&path).unwrap();
    assert!(store::load::<serde_json::Value>(&path, 1).unwrap_err().cause.contains("format 2"));
    assert!(store::save(&path, 1, &state).unwrap_err().cause.contains("format 2"));
    assert_eq!(fs::read(&path).unwrap(), before);
    store::save(&path, 3, &state).unwrap();
}
