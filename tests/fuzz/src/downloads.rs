//! What comes from a mirror or in a bundle.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use artifacts::{archive, files};
use flate2::Compression;
use flate2::write::GzEncoder;
use model::manifest::Manifest;
use model::os::Arch;
use model::{Digest, Minor, VersionRequest, bundle, elf};

use crate::{Parser, texts};

/// The manifest, a bundle's index, a list of checksums, and a binary's headers.
pub const RELEASE_FILES: Parser =
    Parser { name: "release-files", seeds: release_seeds, check: release_file };
pub const ARCHIVE: Parser = Parser { name: "archive", seeds: archive_seeds, check: unpack };

fn release_seeds() -> Vec<Vec<u8>> {
    let mut binary = b"\x7fELF\x02\x01\x01".to_vec();
    binary.resize(256, 0);
    // A static x86-64 binary with one segment and two sections.
    for (at, value) in
        [(16, 2), (18, 62), (32, 64), (40, 128), (54, 56), (56, 1), (58, 64), (60, 2)]
    {
        binary[at] = value;
    }
    let checksums = format!("{}  a\n{} *./b\n", Digest::of("a"), Digest::of("b"));
    let artifacts = ["kubelet", "kubectl", "cni-plugins"].map(|name| {
        format!("{{name: {name}, arch: amd64, os: linux, uri: 'https://a.test/b', checksum_uri: 'https://a.test/c'}}")
    });
    let manifest = format!(
        "supported_eks_releases:\n- {{major_minor_version: 1.34, latest_patch_version: 3, \
         patch_releases: [{{patch_version: 3, release_date: 2026-02-01, artifacts: [{}]}}]}}\n",
        artifacts.join(",")
    );
    [texts("1/bundle.json"), vec![binary, checksums.into(), manifest.into()]].concat()
}

fn release_file(bytes: &[u8]) -> bool {
    let _ = elf::section(bytes, "name");
    let latest = VersionRequest::Latest(Minor(1, 34));
    let accepted = [
        elf::static_architecture(bytes).is_some(),
        bundle::Index::parse(bytes).is_ok(),
        Digest::from_checksums(&String::from_utf8_lossy(bytes), "b").is_some(),
        Manifest::parse(bytes, "manifest")
            .is_ok_and(|all| all.release(latest, Arch::Amd64).is_ok()),
    ];
    accepted.contains(&true)
}

fn archive_seeds() -> Vec<Vec<u8>> {
    let header = |name: &str| {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_mode(0o4777);
        header.set_size(0);
        header.as_bytes().to_vec()
    };
    vec![
        ["./bin/wanted", "bin/../../above", "/bin/absolute", "bin/deeper/file"]
            .map(header)
            .concat(),
    ]
}

/// Nothing may land outside the target, or with more than plain permissions.
fn unpack(bytes: &[u8]) -> bool {
    // Few changes would get past the headers' checksums.
    let mut tar = bytes.to_vec();
    for block in tar.chunks_exact_mut(512) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("archive");
    let target = directory.path().join("out");
    let mut gzip = GzEncoder::new(fs::File::create(&path).unwrap(), Compression::none());
    gzip.write_all(&tar).and_then(|()| gzip.finish()).unwrap();
    let members = archive::stage(&path, "bin", &[], &target).unwrap_or_default();
    assert!(files::list(directory.path()).iter().all(|file| [&path, &target].contains(&file)));
    let has_members = !members.is_empty();
    for member in members {
        let destination = member.staged.path().to_owned();
        assert_eq!(destination.parent(), Some(&*target));
        if member.staged.commit().is_ok() {
            let mode = destination.symlink_metadata().unwrap().permissions().mode();
            assert_eq!(mode & !0o755, 0o100000, "a plain file, with no special bit");
        }
    }
    has_members
}
