//! Keeps a reconcile from overwriting settings that somebody is editing.

use model::components::Inputs;
use model::config::Overrides;
use model::paths;
use model::resource::Id;

use crate::reconcile::Policy;
use crate::state::StateDir;

/// The saved configuration is written where it is missing, and is otherwise left to its editor.
pub fn keep<'a>(state: &StateDir, inputs: &Inputs, mut policy: Policy<'a>) -> Policy<'a> {
    policy.keep_edits.insert(Id::file(paths::CONFIG));
    // Other flags than ours are those of an `init` that was cut off, and count as an edit.
    let ours = inputs.config.as_ref().and_then(|config| config.flags.as_ref());
    if state.flags_file().is_some_and(|saved| Some(&saved) != ours) {
        policy.held.insert(Id::file(Overrides::PATH));
    }
    policy
}
