//! Asks the ledger which of the things on a machine are nodegraft's own.

use crate::facts::Facts;
use crate::ledger::Ledger;
use crate::nvidia::{DRIVER, NvidiaFacts, TOOLKIT};
use crate::resource::{Id, Kind, Resource, Spec};
use crate::runtime::{Provision, Runtime, Source};
use crate::{paths, render};

impl NvidiaFacts {
    #[must_use]
    pub fn owned_as_in(self, ledger: &Ledger) -> Self {
        let has = |name| ledger.entries.contains_key(&Id::new(Kind::PackageSet, name));
        Self { ours: has(DRIVER), toolkit_is_ours: has(TOOLKIT), ..self }
    }
}

impl Resource {
    /// Those of `run_by` that run an earlier build. Putting the same build back outdates none.
    pub fn outdates(&self, ledger: &Ledger) -> Vec<&'static str> {
        let Spec::Agent { digest, .. } = &self.spec else { return Vec::new() };
        let earlier = ledger.entries.get(&self.id()).and_then(|entry| entry.digest.as_ref());
        if earlier == Some(digest) {
            return Vec::new();
        }
        let is_ours = |unit: &&str| ledger.entries.contains_key(&Id::unit(unit));
        self.run_by.iter().copied().filter(is_ours).collect()
    }
}

/// The earlier choice of containerd, if it still applies. One that never led to a containerd may be made again.
pub fn pinned_runtime<'a>(
    ledger: &'a Ledger,
    source: Option<Source>,
    facts: &Facts,
) -> Option<&'a Runtime> {
    let unpacked = ledger.entries.contains_key(&Id::new(Kind::Archive, "containerd"));
    ledger.runtime.as_ref().filter(|runtime| match runtime.provision {
        Provision::None if facts.containerd.is_none() => false,
        _ => unpacked || ledger.reached.is_some() || runtime.asked == source,
    })
}

/// Whether containerd's `config.toml` exists, and nodegraft has never replaced it.
pub fn config_is_owners(facts: &Facts, ledger: &Ledger) -> bool {
    // An entry without a digest was taken over from nodeadm, and the file is still nodeadm's.
    let entry = ledger.entries.get(&Id::file(paths::CONTAINERD_CONFIG));
    entry.is_none_or(|entry| entry.digest.is_none())
        && facts.containerd_config.as_ref().is_some_and(|text| !text.starts_with(render::HEADER))
}
