//! Replacing files and unpacking archives, in a scratch directory.
#![allow(clippy::unwrap_used)]

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use nodegraft_host::archive;
use nodegraft_host::files::{self, Staged};
use tar::EntryType;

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
    let (link, target) = (directory.path().join("link"), directory.path().join("target"));
    fs::write(&target, "theirs").unwrap();
    symlink(&target, &link).unwrap();
    files::write(&link, 0o600, b"ours").unwrap();
    assert_eq!(fs::read_to_string(&target).unwrap(), "theirs");
    assert_eq!(fs::read_to_string(&link).unwrap(), "ours");
}

#[test]
fn a_shared_file_keeps_its_link_and_mode() {
    let directory = tempfile::tempdir().unwrap();
    let (link, target) = (directory.path().join("link"), directory.path().join("target"));
    fs::write(&target, "before").unwrap();
    fs::set_permissions(&target, Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &link).unwrap();
    files::rewrite(&link, b"after").unwrap();
    assert!(link.is_symlink());
    assert_eq!(fs::read_to_string(&target).unwrap(), "after");
    assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn only_plain_files_of_the_folder_come_out_of_an_archive() {
    let directory = tempfile::tempdir().unwrap();
    let (path, target) = (directory.path().join("archive"), directory.path().join("out"));
    let gzip = flate2::write::GzEncoder::new(
        fs::File::create(&path).unwrap(),
        flate2::Compression::fast(),
    );
    let mut tar = tar::Builder::new(gzip);
    for (name, kind) in [
        ("./bin/wanted", EntryType::Regular),
        ("bin/skipped", EntryType::Regular),
        ("bin/../../above", EntryType::Regular),
        ("/bin/absolute", EntryType::Regular),
        ("bin/deeper/file", EntryType::Regular),
        ("bin/link", EntryType::Symlink),
    ] {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o4777);
        header.set_size(0);
        header.set_cksum();
        tar.append(&header, io::empty()).unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap();
    for member in archive::stage(&path, "bin", &["skipped"], &target).unwrap() {
        member.staged.commit().unwrap();
    }
    assert_eq!(names(directory.path()), ["archive", "out"]);
    assert_eq!(names(&target), ["wanted"]);
    assert_eq!(target.join("wanted").metadata().unwrap().permissions().mode() & 0o7777, 0o755);
}
