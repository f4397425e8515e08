//! Archives that are odd, damaged or too large.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use flate2::Compression;
use flate2::write::GzEncoder;
use nodegraft_artifacts::{archive, files};
use tar::EntryType::{self, GNULongName, Regular, Symlink};

fn header(name: &str, kind: EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o4777);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

/// The names and modes of what came out. Nothing may land outside the target.
fn unpack(tar: &[u8]) -> Result<Vec<(String, u32)>, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("archive");
    let target = directory.path().join("out");
    let mut gzip = GzEncoder::new(fs::File::create(&path).unwrap(), Compression::fast());
    gzip.write_all(tar).and_then(|()| gzip.finish()).unwrap();
    let staged = archive::stage(&path, "bin", &["skipped"], &target);
    assert!(files::list(directory.path()).iter().all(|file| [&path, &target].contains(&file)));
    let describe = |member: archive::Member| {
        let staged_at = member.staged.path().to_owned();
        member.staged.commit().unwrap();
        let name = staged_at.strip_prefix(&target).unwrap().to_str().unwrap().to_owned();
        (name, staged_at.metadata().unwrap().permissions().mode() & 0o7777)
    };
    Ok(staged.map_err(|problem| problem.cause)?.into_iter().map(describe).collect())
}

fn odd_entries() -> Vec<u8> {
    let names =
        ["./bin/wanted", "bin/skipped", "bin/../../above", "/bin/absolute", "bin/deeper/file"];
    [names.map(|name| header(name, Regular, 0)).concat(), header("bin/link", Symlink, 0)].concat()
}

#[test]
fn only_plain_files_of_the_folder_come_out_of_an_archive() {
    assert_eq!(unpack(&odd_entries()).unwrap(), [("wanted".into(), 0o755)]);
}

#[test]
fn an_archive_past_the_limits_is_refused_from_its_headers() {
    let many = (0..300).flat_map(|number| header(&format!("bin/{number}"), Regular, 0)).collect();
    for tar in [many, header("bin/a", Regular, 2 << 30), header("name", GNULongName, 2 << 30)] {
        assert!(unpack(&tar).unwrap_err().contains("more than 1 GiB or 256 entries"));
    }
}
