//! The crates that a workstation needs must build without Linux.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const PORTABLE: [&str; 10] =
    ["artifacts", "aws", "cluster", "controller", "fleet", "mesh", "model", "net", "netpol", "pki"];
/// Libraries that need Linux, or that make it easy to call something that does.
const LINUX_LIBRARIES: [&str; 10] = [
    "libc",
    "listenfd",
    "nix",
    "nvml-wrapper",
    "os-release",
    "rtnetlink",
    "rustix",
    "sd-notify",
    "systemd-journal-logger",
    "tun-rs",
];
/// What the standard library, tokio and socket2 offer on Linux alone.
const LINUX_CALLS: [&str; 6] =
    ["os::linux", "target_os", "bind_device", "set_mark", "set_quickack", "set_tcp_user_timeout"];

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name)
}

fn dependencies(name: &str) -> Vec<String> {
    let manifest = fs::read_to_string(folder(name).join("Cargo.toml")).unwrap();
    let manifest: toml::Table = manifest.parse().unwrap();
    assert!(!manifest.contains_key("target"), "{name} has dependencies for some targets only");
    manifest["dependencies"].as_table().unwrap().keys().cloned().collect()
}

fn sources(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

/// What ties a crate to Linux. A portable dependency is checked in its own turn.
fn linux_ties(name: &str) -> BTreeSet<String> {
    let needs_linux = |dependency: &String| {
        let is_ours = folder(dependency).is_dir();
        LINUX_LIBRARIES.contains(&dependency.as_str())
            || (is_ours && !PORTABLE.contains(&dependency.as_str()))
    };
    let mut ties: BTreeSet<_> = dependencies(name).into_iter().filter(needs_linux).collect();
    for path in sources(&folder(name).join("src")) {
        let text = fs::read_to_string(&path).unwrap();
        let calls = LINUX_CALLS.iter().filter(|call| text.contains(**call));
        ties.extend(calls.map(|call| format!("{call} in {}", path.display())));
    }
    ties
}

#[test]
fn no_portable_crate_is_tied_to_linux() {
    for name in PORTABLE {
        assert_eq!(linux_ties(name), BTreeSet::new(), "{name}");
    }
}

#[test]
fn the_ties_of_the_linux_crates_are_found() {
    assert!(linux_ties("host").contains("nix"));
    assert!(linux_ties("identity").contains("host"));
}
