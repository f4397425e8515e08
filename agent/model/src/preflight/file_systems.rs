//! Whether the node's directories are on file systems that can serve them.

use crate::components::kubelet;
use crate::config::Config;
use crate::facts::Facts;
use crate::runtime::{self, config_file};
use crate::{Problem, Version, paths};

/// overlayfs cannot keep its upper layer on these.
const UNFIT_FOR_OVERLAYFS: [&str; 14] = [
    "9p", "ceph", "cifs", "ecryptfs", "exfat", "fuse", "fuseblk", "nfs", "nfs4", "ntfs", "ntfs3",
    "overlay", "smb3", "vfat",
];
const FIRST_FIT_ZFS: Version = Version(2, 2, 0);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Directory {
    pub path: String,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Binaries that an image has brought, which may be read-only.
    InstalledBinaries,
    NewBinaries,
    Data,
    /// The layers of containers, under containerd's overlayfs snapshotter.
    Snapshots,
}

/// The one that holds, or will hold, a directory.
#[derive(Debug, Clone, Default)]
pub struct FileSystem {
    pub mount_point: String,
    pub kind: String,
    pub is_read_only: bool,
    pub is_noexec: bool,
    /// Of the kernel module, for ZFS.
    pub version: Option<Version>,
}

pub fn containerd_root(facts: &Facts, config: &Config) -> String {
    let [(_, root), ..] =
        config_file::disruptive_settings(&config.containerd.config, &facts.containerd_fragments);
    let [earlier_root, ..] = runtime::storage(facts);
    root.or(earlier_root).unwrap_or(paths::CONTAINERD_ROOT.into())
}

pub fn directories(facts: &Facts, config: &Config, is_installed: bool) -> Vec<Directory> {
    let [_, _, (_, snapshotter), _] =
        config_file::disruptive_settings(&config.containerd.config, &facts.containerd_fragments);
    let [_, _, earlier_snapshotter] = runtime::storage(facts);
    let root = containerd_root(facts, config);
    let root_purpose = match snapshotter.or(earlier_snapshotter).as_deref() {
        None | Some("" | "overlayfs") => Purpose::Snapshots,
        Some(_) => Purpose::Data,
    };
    let kubelet_root = kubelet::root_directory(Some(config)).to_string_lossy().into_owned();
    let binaries = if is_installed { Purpose::InstalledBinaries } else { Purpose::NewBinaries };
    let all = [
        ("/usr/bin", binaries),
        (paths::LOCAL_BIN_DIR, binaries),
        (paths::CNI_BIN_DIR, binaries),
        ("/etc", Purpose::Data),
        ("/var/log", Purpose::Data),
        (&kubelet_root, Purpose::Data),
        (&root, root_purpose),
    ];
    all.map(|(path, purpose)| Directory { path: path.into(), purpose }).into()
}

pub(super) fn refusals(found: &[(Directory, FileSystem)]) -> Vec<Problem> {
    let mut refusals: Vec<Problem> = Vec::new();
    for (directory, file_system) in found {
        let checks = [read_only, noexec, unfit_for_snapshots];
        for refusal in checks.iter().filter_map(|check| check(directory, file_system)) {
            // One mount may hold several of the directories.
            if !refusals.iter().any(|earlier| earlier.cause == refusal.cause) {
                refusals.push(refusal);
            }
        }
    }
    refusals
}

fn read_only(directory: &Directory, file_system: &FileSystem) -> Option<Problem> {
    if !file_system.is_read_only || directory.purpose == Purpose::InstalledBinaries {
        return None;
    }
    let point = &file_system.mount_point;
    Some(Problem::new(
        format!("cannot write in {}", directory.path),
        format!("{point} is mounted read-only"),
        format!(
            "Mount {point} read-write. If a disk error has made it read-only, `dmesg` says so."
        ),
    ))
}

fn noexec(directory: &Directory, file_system: &FileSystem) -> Option<Problem> {
    let has_binaries =
        matches!(directory.purpose, Purpose::InstalledBinaries | Purpose::NewBinaries);
    if !file_system.is_noexec || !has_binaries {
        return None;
    }
    let point = &file_system.mount_point;
    Some(Problem::new(
        format!("the binaries in {} cannot be run", directory.path),
        format!("{point} is mounted with noexec"),
        format!("Take noexec off its line in /etc/fstab, and run `mount -o remount,exec {point}`."),
    ))
}

fn unfit_for_snapshots(directory: &Directory, file_system: &FileSystem) -> Option<Problem> {
    if directory.purpose != Purpose::Snapshots {
        return None;
    }
    // FUSE's kinds are written like fuse.sshfs.
    let kind = match (file_system.kind.split('.').next()?, file_system.version) {
        ("zfs", Some(version)) if version < FIRST_FIT_ZFS => format!("ZFS {version}"),
        (kind, _) if UNFIT_FOR_OVERLAYFS.contains(&kind) => {
            format!("a file system of the type {}", file_system.kind)
        }
        _ => return None,
    };
    let path = &directory.path;
    Some(Problem::new(
        "containerd's overlayfs snapshotter would start no container",
        format!("{path} is on {kind}, where overlayfs cannot keep a writable layer"),
        format!(
            "Mount an ext4 or XFS file system at {path}. Or, in spec.containerd.config, set root to a \
             directory on one, or snapshotter to \"native\", which takes far more room."
        ),
    ))
}
