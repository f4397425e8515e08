//! What the ledger knows of one resource.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::resource::{Id, Resource};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub component: String,
    pub prior: Prior,
    /// What we last put there. For an archive, the digest of the archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applied: Option<Applied>,
    /// The archive that the file came out of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_of: Option<Id>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarts: Option<String>,
}

/// What was there before our first change, and so what a revert goes back to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "was", rename_all = "kebab-case")]
pub enum Prior {
    /// Nothing: we created it.
    Absent,
    /// The very thing that we wanted. It stays its owner's.
    Same,
    /// Another file, of which a backup is kept under its digest.
    File {
        digest: Digest,
        mode: u32,
        uid: u32,
        gid: u32,
    },
    Link {
        target: String,
    },
    /// The package was missing, but this configuration file of it was there. The package adopts the
    /// file, and would take it along when it is purged.
    Conffile {
        path: String,
    },
    /// The members of a package set that were installed when an install began which has not ended.
    Packages {
        installed: BTreeSet<String>,
    },
    Sysctl {
        value: String,
    },
    Swap {
        areas: Vec<String>,
    },
    /// The owner's firewall rules that ours has replaced or absorbed.
    FirewallRules {
        displaced: Vec<String>,
    },
    /// The zone had the member already, in one of firewalld's two configurations.
    Trusted {
        scope: String,
    },
    FirewallPolicy {
        policy: String,
    },
    /// The unit was running.
    Running,
    Label {
        value: String,
    },
}

/// What our latest change has found out that observing cannot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Applied {
    /// The digest was verified for this URL.
    Download { url: String },
    /// The digest is that of the file in this package, which is given with its version.
    PackagedFile { package: String },
    /// Our installs have added these members of a package set.
    Packages { added: BTreeSet<String> },
    /// It was tried in this boot, and is tried again in the next.
    Boot { id: String },
}

impl Entry {
    pub fn new(component: &str, prior: Prior) -> Self {
        Self {
            component: component.to_owned(),
            prior,
            digest: None,
            mode: None,
            applied: None,
            part_of: None,
            restarts: None,
        }
    }

    pub fn for_resource(resource: &Resource, prior: Prior) -> Self {
        let restarts = resource.restarts.map(str::to_owned);
        Self { restarts, ..Self::new(resource.component, prior) }
    }

    /// The URL that the digest was verified for.
    pub fn url(&self) -> Option<&str> {
        match &self.applied {
            Some(Applied::Download { url }) => Some(url),
            _ => None,
        }
    }

    /// For a package set, which of its `installed` members have come with our installs.
    pub fn added_among(&self, installed: &BTreeSet<String>) -> BTreeSet<String> {
        let mut ours = BTreeSet::new();
        if let Some(Applied::Packages { added }) = &self.applied {
            ours.extend(installed.intersection(added).cloned());
        }
        if let Prior::Packages { installed: before } = &self.prior {
            ours.extend(installed.difference(before).cloned());
        }
        ours
    }
}
