//! The ledger: the goal, the inputs that last worked, the entries and what is still owed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Prior};
use crate::cluster::Cluster;
use crate::config::{GroupSettings, Overrides};
use crate::firewall::Inherited;
use crate::profile::Profile;
use crate::release::Release;
use crate::resource::Id;
use crate::runtime::Runtime;
use crate::uninstall::Removal;
use crate::upgrade::{Pins, Upgrade};
use crate::{Digest, Problem, Secret};

/// How far a verb takes the machine. A later goal includes the earlier ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Installed,
    Joined,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    /// Counts saves, so that the newer of the two copies can be told.
    pub generation: u64,
    /// Saved before a reconcile begins.
    pub goal: Option<Goal>,
    /// The furthest goal for which a reconcile has succeeded.
    pub reached: Option<Goal>,
    pub release: Option<Release>,
    pub runtime: Option<Runtime>,
    pub cluster: Option<Cluster>,
    pub profile: Option<Profile>,
    #[serde(rename = "accepted")]
    pub last_known_good: Option<LastKnownGood>,
    #[serde(rename = "undertaking")]
    pub operation: Option<Operation>,
    /// Why the latest upgrade failed, if it did.
    pub failed_upgrade: Option<Problem>,
    pub entries: BTreeMap<Id, Entry>,
    /// Units whose files have changed since they last started.
    pub restarts_owed: BTreeSet<String>,
    /// Files that have changed since systemd, or the host's service that reads them, last did so.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reloads_owed: BTreeSet<String>,
    /// A cordon of ours that has outlasted the operation which set it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cordon: Option<OwnCordon>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OwnCordon {
    /// A rollback has failed. The next upgrade that succeeds lifts it.
    Kept,
    /// The API server could not be told to lift it, and repair tries again.
    ToLift,
}

/// The last input that worked. It holds while the input on the machine cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastKnownGood {
    pub config: Secret,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flags: Option<Overrides>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupSettings>,
    pub containerd_fragments: Vec<(String, String)>,
    /// The node takes up what is in containerd's `conf.d`. Release 0.1 did not, so on its nodes a
    /// file there may be long out of use.
    #[serde(default)]
    pub reads_drop_ins: bool,
    /// The node IP, where it was not left to kubelet.
    pub node_ip: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_bridges: Vec<String>,
    /// `None` as release 0.1 has saved it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited: Option<Inherited>,
}

/// A goal that takes more than one reconcile. Whoever holds the driver lock goes on from its phase.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "goal", rename_all = "lowercase")]
pub enum Operation {
    Upgrading(Box<Upgrade>),
    Removing(Removal),
}

impl Ledger {
    /// Records a change that is about to be made. The first prior state stands, because from then on
    /// what we find is our own work.
    pub fn claim(&mut self, id: Id, mut entry: Entry) {
        if entry.prior != Prior::Same {
            self.restarts_owed.extend(entry.restarts.clone());
        }
        // A file that was right as found stays its owner's when it is only repaired.
        if let Some(earlier) = self.entries.get(&id)
            && (earlier.prior != Prior::Same || earlier.digest == entry.digest)
        {
            entry.prior = earlier.prior.clone();
        }
        self.entries.insert(id, entry);
    }

    /// The digest that was verified for `url` when `id` was installed from it.
    pub fn verified_digest(&self, id: &Id, url: &str) -> Option<&Digest> {
        self.entries.get(id).filter(|entry| entry.url() == Some(url))?.digest.as_ref()
    }

    /// Also knows the files on both sides of an upgrade, so that neither needs the network.
    pub fn known_digest(&self, id: &Id, url: &str) -> Option<&Digest> {
        self.verified_digest(id, url).or_else(|| self.upgrade()?.digests.get(url))
    }

    pub fn upgrade(&self) -> Option<&Upgrade> {
        match &self.operation {
            Some(Operation::Upgrading(upgrade)) => Some(upgrade),
            _ => None,
        }
    }

    /// The versions and settings that last worked.
    pub fn pins(&self) -> Option<Pins> {
        let last = self.last_known_good.clone()?;
        Some(Pins {
            release: self.release.clone()?,
            runtime: self.runtime.clone()?,
            cluster: self.cluster.clone()?,
            config: last.config,
            flags: last.flags,
            group: last.group,
            containerd_fragments: last.containerd_fragments,
        })
    }

    pub fn has_joined(&self) -> bool {
        self.reached == Some(Goal::Joined)
    }

    pub fn members<'a>(&'a self, archive: &'a Id) -> impl Iterator<Item = (&'a Id, &'a Entry)> {
        self.entries.iter().filter(move |(_, entry)| entry.part_of.as_ref() == Some(archive))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_right_as_found_is_its_owners_until_it_is_replaced() {
        let id = Id::file("/a");
        let mut ledger = Ledger::default();
        let mut claim = |prior, text| {
            let entry = Entry { digest: Some(Digest::of(text)), ..Entry::new("component", prior) };
            ledger.claim(id.clone(), entry);
            ledger.entries[&id].prior.clone()
        };
        assert_eq!(claim(Prior::Same, "one"), Prior::Same);
        assert_eq!(claim(Prior::Absent, "one"), Prior::Same);
        assert_eq!(claim(Prior::Absent, "two"), Prior::Absent);
    }
}
