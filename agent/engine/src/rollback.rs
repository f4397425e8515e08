//! Takes back new settings from `init` that kubelet or containerd does not start with.

use model::config::Overrides;
use model::plan::Change;
use model::resource::Id;
use model::upgrade::Pins;
use model::{ErrorKind, Problem, Result, paths};

use crate::session::Session;
use crate::{gpus, ready, saved_config};

/// A join's pass. On a node that had joined before, a failed unit brings the last good settings back.
pub async fn converge(session: &mut Session, changes: &[Change]) -> Result<()> {
    let last_good = last_good(session);
    let outcome = gpus::converge(session, changes).await;
    match (outcome, last_good) {
        (Err(problem), Some(pins)) if problem.kind == ErrorKind::UnitFailed => {
            Err(roll_back(session, &pins, changes, problem).await)
        }
        (outcome, _) => outcome,
    }
}

/// `None` if the settings are the same, or are those of another identity or cluster.
fn last_good(session: &Session) -> Option<Pins> {
    let pins = session.pins().ok()?;
    let before = session.machine.book.read(saved_config::accepted)?;
    let after = session.config().ok()?;
    let is_edit = !before.same_source(after)
        || pins.containerd_fragments != session.inputs.facts.containerd_fragments;
    let profile = session.machine.book.read(|ledger| ledger.profile.clone());
    (is_edit && before.same_membership(after) && profile == session.inputs.profile).then_some(pins)
}

async fn roll_back(session: &mut Session, pins: &Pins, made: &[Change], why: Problem) -> Problem {
    tracing::warn!("going back to the last good settings, because {}", why.what);
    // A file that its owner has edited in place stays as it is, and is reported.
    let saved = [Id::file(paths::CONFIG), Id::file(Overrides::PATH)];
    session.spares_config = !made.iter().any(|change| saved.contains(&change.id));
    let back = async {
        session.pin(pins)?;
        session.converge(&session.plan().await?).await?;
        ready::kubelet_comes_up(&session.config()?.kubelet).await
    };
    match back.await {
        Ok(()) => why
            .during("the new settings failed, and were rolled back")
            .fixed_by("The node runs as before. Correct the settings, and run the command again."),
        Err(second) => {
            let problem = why.during("the new settings failed, and so did the rollback");
            let cause = format!("{}\nThen {}: {}", problem.cause, second.what, second.cause);
            Problem { cause, ..problem }.fixed_by("Run `nodegraft debug`.")
        }
    }
}
