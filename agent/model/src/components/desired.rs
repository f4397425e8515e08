//! What the components want, taken together.

use std::collections::BTreeSet;

use crate::ledger::Ledger;
use crate::resource::{Id, Kind, Resource, Spec};
use crate::{Problem, Result, paths};

#[derive(Debug, Clone, Default)]
pub struct Desired {
    pub resources: Vec<Resource>,
    /// The components that had all their inputs.
    pub complete: Vec<&'static str>,
    /// The others, each with what it waits for.
    pub pending: Vec<(&'static str, &'static str)>,
    /// Why components have given way to other software, or cannot be set up here.
    pub contested: Vec<Problem>,
    /// What stays as it is in this reconcile, whatever it looks like.
    pub held: BTreeSet<Id>,
    /// What is created if it is missing, and otherwise stays as it is.
    pub kept_if_present: BTreeSet<Id>,
}

impl Desired {
    /// Adds the directories that we made for the files. Others' directories are theirs to set.
    /// `is_pruned` tells the components that keep a directory only while they have a file in it.
    pub fn keep_directories(&mut self, ledger: &Ledger, is_pruned: impl Fn(&str) -> bool) {
        let made = ledger.entries.keys().filter(|id| id.kind == Kind::Directory);
        let is_kept = |id: &&Id| {
            !is_pruned(&ledger.entries[*id].component)
                || self.resources.iter().any(|resource| resource.id().is_below(id))
        };
        let made = Vec::from_iter(made.filter(is_kept).map(|id| (id.name.as_str(), 0o755)));
        let made = made.into_iter().chain([(paths::STATE_DIR, 0o700)]);
        self.resources
            .extend(made.map(|(path, mode)| Spec::Directory { path: path.into(), mode }.into()));
    }

    /// The packages of one transaction become one resource.
    pub(super) fn add(&mut self, new: Resource) -> Result<()> {
        let id = new.id();
        let Some(old) = self.resources.iter_mut().find(|old| old.id() == id) else {
            self.resources.push(new);
            return Ok(());
        };
        let (Spec::Packages(packages), Spec::Packages(more)) = (&mut old.spec, new.spec) else {
            return Err(Problem::new(
                format!("cannot plan {id}"),
                "the configuration names a path that nodegraft needs for something else",
                "Choose another path.",
            ));
        };
        packages.extend(more);
        old.needs.extend(new.needs);
        old.before.extend(new.before);
        Ok(())
    }
}
