//! An edit of the configuration or of containerd's fragments, and whether it is safe unattended.

use jiff::Timestamp;
use model::components::Inputs;
use model::config::Config;
use model::repair::{self, History};
use model::resource::Id;
use model::runtime::fragments::Fragment;
use model::{Digest, Problem, Result};

use super::steps::RepairSteps;
use crate::discover::Discovered;
use crate::ops::platform::Node;
use crate::resources::Backend;

pub struct Edit {
    pub config: Config,
    fragments: Vec<Fragment>,
    digest: Digest,
}

impl Edit {
    /// What the files say, where that is not what the node has.
    pub fn find<P: RepairSteps>(platform: &P, node: &Node<P>) -> Result<Option<Self>> {
        let in_force = node.config()?;
        let fragments = platform.containerd_fragments(node)?;
        let config = match platform.state().config_file()? {
            Some(in_file) => platform.without_spent_code(&in_file),
            None => in_force.clone(),
        };
        if config.same_source(in_force) && fragments == node.inputs.facts.containerd_fragments {
            return Ok(None);
        }
        let digest = Digest::of(format!("{}{:?}{fragments:?}", config.text.expose(), config.flags));
        Ok(Some(Self { config, fragments, digest }))
    }

    /// The node with the edit, unless that is known to fail or needs a drain.
    pub async fn check<B: Backend + Clone>(
        &self,
        node: &Discovered<B>,
        history: &History,
        now: Timestamp,
    ) -> Result<Discovered<B>> {
        if let Some((digest, problem)) = &history.rejected
            && *digest == self.digest
        {
            return Err(problem.clone());
        }
        history.allows(&self.backoff_key(), now).map_err(|_| unproved())?;
        let before = (node.config()?, &node.inputs.facts.containerd_fragments[..]);
        repair::check_edit(before, (&self.config, &self.fragments))?;
        let mut inputs = Inputs { config: Some(self.config.clone()), ..node.inputs.clone() };
        inputs.facts.containerd_fragments.clone_from(&self.fragments);
        node.backend.check_settings(&inputs).map_err(last_good_holds)?;
        node.backend.check_pods_survive(&inputs).await.map_err(last_good_holds)?;
        node.backend.validate(&inputs).await.map_err(last_good_holds)?;
        Ok(node.with_inputs(inputs))
    }

    /// A service has failed with it, and so it is not tried again.
    pub fn reject(self, breakdown: Problem, history: &mut History) -> Problem {
        let problem = last_good_holds(breakdown.during("an edit of the settings was taken back"));
        history.rejected = Some((self.digest, problem.clone()));
        problem
    }

    /// Another fault has kept it from proving itself. It is tried again, with a backoff.
    pub fn postpone(self, history: &mut History, now: Timestamp) -> Problem {
        history.count(&self.backoff_key(), now);
        unproved()
    }

    /// Another edit starts afresh, since it may be the very cure.
    fn backoff_key(&self) -> Id {
        Id::file(self.digest.as_str())
    }
}

fn unproved() -> Problem {
    last_good_holds(Problem::new(
        "an edit of the settings is not in force yet",
        "another fault keeps the services from starting with it",
        "Remove that fault, and run `nodegraft repair`.",
    ))
}

pub fn last_good_holds(problem: Problem) -> Problem {
    let fix = format!("{} Until then the last good settings hold.", problem.fix);
    problem.fixed_by(fix)
}
