//! All that generic code may know of a component.

use super::inputs::{Built, Inputs};
use super::teardown::{Residue, RevertRule, Teardown};
use crate::ledger::Goal;
use crate::resource::Id;

pub struct Component {
    /// The ledger stores it.
    pub name: &'static str,
    /// The first goal that includes it.
    pub(super) goal: Goal,
    pub(super) build: fn(&Inputs) -> Built,
    /// Set where its failure fails no upgrade, to the feature that the node would then lack.
    pub(super) optional: Option<&'static str>,
    /// A resource of its own that no reconcile may change or remove now.
    pub(super) held: fn(&Inputs) -> Option<Id>,
    /// With `--skip config`, its files are written only where they are missing.
    pub(super) config_is_skippable: bool,
    pub prune: Prune,
    /// It is part of the container runtime, which an uninstall leaves if something else uses it.
    pub is_runtime: bool,
    pub(super) readers: &'static [ServiceReader],
    /// For its resources that are not reverted like the others of their kind.
    pub(super) reverts: &'static [RevertRule],
    /// What its software leaves at run time, which the ledger does not list.
    pub(super) residue: fn(&Teardown) -> Vec<Residue>,
    /// The names of what it keeps in the state directory.
    pub(super) state_files: &'static [&'static str],
}

/// What a reconcile reverts once the component no longer wants it. The rest waits for an uninstall.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Prune {
    /// Files, archives, lines in files, labels and firewall rules.
    Settings,
    SettingsAndUnits,
    /// Also the directories that it has made, once they are empty.
    SettingsAndDirectories,
}

/// What has to be told when a file has changed, and is not restarted for it as a resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Systemd,
    Service(ServiceReader),
}

/// One of the host's own services. It is told only while it runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServiceReader {
    pub path: &'static str,
    pub unit: &'static str,
    pub reload: Reload,
    pub is_told_of_revert: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reload {
    /// With this verb.
    Systemctl(&'static str),
    /// Its own reload, after which the rules that were never saved are put back.
    Firewalld,
}

impl Component {
    /// Part of `install`.
    pub(super) const fn software(name: &'static str, build: fn(&Inputs) -> Built) -> Self {
        Self {
            name,
            goal: Goal::Installed,
            build,
            optional: None,
            held: |_| None,
            config_is_skippable: false,
            prune: Prune::Settings,
            is_runtime: false,
            readers: &[],
            reverts: &[],
            residue: |_| Vec::new(),
            state_files: &[],
        }
    }

    /// Part of a join.
    pub(super) const fn node(name: &'static str, build: fn(&Inputs) -> Built) -> Self {
        Self { goal: Goal::Joined, ..Self::software(name, build) }
    }
}
