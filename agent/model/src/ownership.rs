//! Asks the ledger which of the things on a machine are nodegraft's own.

use crate::ledger::Ledger;
use crate::nvidia::{DRIVER, Found, TOOLKIT};
use crate::resource::{Id, Kind, Resource, Spec};

impl Found {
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
