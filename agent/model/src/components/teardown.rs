//! How a component says what becomes of it in a revert or an uninstall.

use std::path::PathBuf;

use crate::config::Config;
use crate::ledger::{Goal, Ledger};
use crate::resource::Kind;
use crate::uninstall::Removal;

/// How one resource is reverted. A package or a kernel module with no rule stays, since it may have
/// found other users.
///
/// A rule goes by the resource's ID. The ledger's entry may name another component, as those of
/// packages and of adopted files do.
#[derive(Debug, Clone, Copy)]
pub struct RevertRule {
    pub kind: Kind,
    pub name: &'static str,
    /// It lets a boot finish an uninstall, and so goes after all else.
    pub is_last: bool,
    /// A file that stays where nodegraft's package has come to own it.
    pub stays_if_packaged: bool,
    /// A unit that is not stopped if it ran before us, but restarted once its own files are back.
    pub resumes: bool,
    /// Which of the packages that come with a package set are part of it.
    pub is_member: fn(&str) -> bool,
    /// Which members arrive later by themselves, and go with the set all the same.
    pub is_follower: fn(&str) -> bool,
    pub then: Option<fn() -> Cleanup>,
}

impl RevertRule {
    pub(super) const fn of(kind: Kind, name: &'static str) -> Self {
        Self {
            kind,
            name,
            is_last: false,
            stays_if_packaged: false,
            resumes: false,
            is_member: |_| false,
            is_follower: |_| false,
            then: None,
        }
    }

    pub(super) const fn last(kind: Kind, name: &'static str) -> Self {
        Self { is_last: true, ..Self::of(kind, name) }
    }
}

/// What the components may look at to name their residue.
#[derive(Clone, Copy)]
pub struct Teardown<'a> {
    pub ledger: &'a Ledger,
    pub removal: &'a Removal,
    pub config: Option<&'a Config>,
}

impl Teardown<'_> {
    /// With `--force`. On a machine that was never our node, such data is other software's.
    pub(super) fn removes_node_data(&self) -> bool {
        self.removal.force && self.ledger.goal == Some(Goal::Joined)
    }
}

#[derive(Debug, Clone)]
pub struct Residue {
    pub stage: Stage,
    pub cleanup: Cleanup,
}

/// The points of an uninstall at which residue is removed, in their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// For what would start pods again.
    BeforePods,
    /// Every pod has stopped.
    AfterPods,
    /// The hub has been told that the node is leaving.
    Disconnected,
    /// The ledger's entries are reverted, but for the last ones.
    Reverted,
}

impl Stage {
    pub(super) fn removes(self, cleanups: impl IntoIterator<Item = Cleanup>) -> Vec<Residue> {
        cleanups.into_iter().map(|cleanup| Residue { stage: self, cleanup }).collect()
    }
}

/// One thing to get rid of. Each may be repeated, and none deletes across a mount.
#[derive(Debug, Clone)]
pub enum Cleanup {
    /// Disabled, then stopped.
    Unit(&'static str),
    File(PathBuf),
    /// A directory with all that is in it, unless a link stands in its place.
    Tree(PathBuf),
    /// The entries that are `chosen` by name, and then the directory if that leaves it empty.
    Entries {
        directory: PathBuf,
        chosen: fn(&str) -> bool,
    },
    EmptyDirectory(PathBuf),
    MountsBelow(PathBuf),
    /// The iptables rules of kubelet and kube-proxy.
    KubernetesRules,
    Tunnel,
    /// The container and the port of a self-test that was cut off.
    SelfTest,
    /// The nftables tables of these names, in every family that we use.
    Tables(&'static [&'static str]),
    /// The filtering of bridged traffic, which loading its module has switched on.
    BridgeFiltering,
    /// The loaded modules and the services of a GPU driver whose packages are gone.
    GpuDriver,
}
