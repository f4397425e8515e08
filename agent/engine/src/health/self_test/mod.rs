//! The self-test: a container, and calls from the machine and from the pod network. `init` and `debug`
//! run all of it, and a repair the parts that are due. The health checks read what it has saved.

mod container;
mod host_calls;
mod part_result;
mod pod_calls;
mod saved;
mod session;
mod subject;

use std::time::Duration;

use jiff::Timestamp;
use model::Result;
use model::health::{Finding, State};
use model::self_test::{Part, Run};

use self::part_result::PartResult;
pub use self::saved::{FINDINGS_PATH, findings};
use self::session::Session;
pub use self::session::clean_up_after_kill;
pub use self::subject::Subject;
use crate::state::StateDir;

/// Somebody is waiting, so the cluster is soon asked why a Service is silent.
const ASK_SOON: Duration = Duration::from_millis(20);
/// A fleet's daemons must not ask it about each answer that takes its time.
const ASK_LATE: Duration = Duration::from_secs(1);

/// Runs the parts now, after a test that another process has begun.
pub async fn run(subject: &Subject<'_>, parts: &[Part]) -> Result<Vec<Finding>> {
    let session = Session::begin().await?;
    if matches!(State::of(&StateDir::system().ledger()?), State::Removing | State::Absent) {
        return Ok(Vec::new());
    }
    run_in(session, subject, parts, ASK_SOON).await
}

/// Whether each part could be made at its last run, and found no fault.
pub fn is_settled() -> bool {
    saved::schedule().runs.values().all(|run| run.is_settled)
}

/// Runs the parts that are due, unless another process is at it.
pub async fn repeat(subject: &Subject<'_>) -> Result<()> {
    let schedule = saved::schedule();
    let is_due =
        |part: &Part| schedule.is_due(*part, &subject.circumstances(*part), Timestamp::now());
    let due = Vec::from_iter(Part::ALL.into_iter().filter(is_due));
    if !due.is_empty()
        && let Some(session) = Session::begin_if_free()?
    {
        run_in(session, subject, &due, ASK_LATE).await?;
    }
    Ok(())
}

async fn run_in(
    mut session: Session,
    subject: &Subject<'_>,
    parts: &[Part],
    ask_after: Duration,
) -> Result<Vec<Finding>> {
    let has = |part| parts.contains(&part);
    let mut schedule = saved::schedule();
    if has(Part::Container) || has(Part::Pod) {
        // If this is cut off, the next repair runs them again, and so clears up.
        schedule.runs.retain(|part, _| !has(*part));
        saved::save_schedule(&schedule)?;
        session.guard_against_kill()?;
    }
    let in_container =
        async { if has(Part::Container) { vec![container::run().await] } else { Vec::new() } };
    let on_network = async {
        if has(Part::Pod) {
            pod_calls::run_with_host(subject, ask_after).await.into()
        } else if has(Part::Host) {
            vec![host_calls::run(subject, ask_after).await.0]
        } else {
            Vec::new()
        }
    };
    let (mut results, more) = tokio::join!(in_container, on_network);
    results.extend(more);

    let found = Vec::from_iter(results.iter().flat_map(PartResult::findings));
    saved::save_findings(&found)?;
    for result in &results {
        let circumstances = subject.circumstances(result.part);
        let run = Run { at: Timestamp::now(), circumstances, is_settled: result.is_settled() };
        schedule.runs.insert(result.part, run);
    }
    saved::save_schedule(&schedule)?;
    session.end().await;
    Ok(found)
}
