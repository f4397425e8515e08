//! Takes up an edit of the configuration or of containerd's fragments, if it is safe unattended.

use std::io::Write;
use std::path::Path;

use host::files::Explain;
use host::images;
use model::config::Config;
use model::recipes::{self, Inputs};
use model::repair::{self, History};
use model::resource::Spec;
use model::{Digest, Problem, Result, paths};

use crate::session::Session;
use crate::{activation, labels, saved_config};

pub struct Edit {
    pub config: Config,
    fragments: Vec<(String, String)>,
    pub digest: Digest,
}

impl Edit {
    /// What the files say, where that is not what the session has.
    pub fn find(session: &Session) -> Result<Option<Self>> {
        let accepted = session.config()?;
        let fragments =
            crate::containerd::read_fragments_unattended(&session.machine, &session.inputs.facts)?;
        let in_file = saved_config::from_file()?;
        let config =
            in_file.as_ref().map_or_else(|| accepted.clone(), activation::without_spent_code);
        if config.same_source(accepted) && fragments == session.inputs.facts.containerd_fragments {
            return Ok(None);
        }
        let digest = Digest::of(format!("{}{:?}{fragments:?}", config.text.expose(), config.flags));
        Ok(Some(Self { config, fragments, digest }))
    }

    /// The session's inputs with the edit, unless it is known to fail or needs a drain.
    pub async fn check(&self, session: &Session, history: &History) -> Result<Inputs> {
        if let Some((_, problem)) = history.rejected.clone().filter(|(one, _)| *one == self.digest)
        {
            return Err(problem);
        }
        let before = (session.config()?, &session.inputs.facts.containerd_fragments[..]);
        repair::check_edit(before, (&self.config, &self.fragments))?;
        let inputs = self.applied_to(&session.inputs);
        labels::check(&session.machine, &inputs).await.map_err(holding)?;
        check_containerd(&inputs).await.map_err(holding)?;
        Ok(inputs)
    }

    pub fn applied_to(&self, inputs: &Inputs) -> Inputs {
        let mut inputs = Inputs { config: Some(self.config.clone()), ..inputs.clone() };
        inputs.facts.containerd_fragments = self.fragments.clone();
        inputs
    }
}

pub fn holding(problem: Problem) -> Problem {
    let fix = format!("{} Until then the last good settings hold.", problem.fix);
    problem.fixed_by(fix)
}

/// Has the installed containerd read the settings that these inputs lead to.
pub async fn check_containerd(inputs: &Inputs) -> Result<()> {
    for resource in recipes::desire(inputs)?.resources {
        if let Spec::File { path, text, .. } = resource.spec
            && path == paths::CONTAINERD_CONFIG
            && inputs.facts.containerd.is_some()
            && inputs.facts.containerd_config.as_deref() != Some(text.expose())
        {
            let run = Path::new("/run");
            let mut file = tempfile::NamedTempFile::new_in(run).or_explain("write in", run)?;
            file.write_all(text.expose().as_bytes()).or_explain("write in", run)?;
            images::check_configuration(file.path()).await?;
        }
    }
    Ok(())
}
