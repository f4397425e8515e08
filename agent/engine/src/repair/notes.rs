//! What one pass leaves for the next: its history, a pause, and word that the node was removed.

use std::path::Path;
use std::time::Duration;

use host::{files, store};
use jiff::Timestamp;
use model::repair::History;
use model::{Problem, Result, paths};
use serde::{Deserialize, Serialize};

use crate::session;

const FORMAT: u32 = 1;
const HISTORY: &str = "/run/nodegraft/history.json";
pub const PAUSE: &str = "/var/lib/nodegraft/pause.json";
const RETIRED: &str = "/var/lib/nodegraft/retired.json";

#[derive(Serialize, Deserialize)]
struct Pause {
    until: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Retired {
    at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    source: Option<Source>,
}

/// Who has told the node of its removal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Hub,
    Ssm,
    /// The annotation on its Node.
    #[serde(other)]
    Cluster,
}

pub fn history() -> History {
    store::load(Path::new(HISTORY), FORMAT).ok().flatten().unwrap_or_default()
}

/// The caller holds the converge lock.
pub fn keep(new: &History) -> Result<()> {
    if *new == history() { Ok(()) } else { store::overwrite(Path::new(HISTORY), FORMAT, new) }
}

/// After `init`, earlier trouble no longer counts.
pub fn start_over() -> Result<()> {
    let mut history = history();
    history.start_over();
    keep(&history)?;
    files::remove(Path::new(RETIRED))
}

pub fn paused_until() -> Option<Timestamp> {
    let pause: Pause = store::load(Path::new(PAUSE), FORMAT).ok()??;
    Some(pause.until).filter(|&until| until > Timestamp::now())
}

/// Returns once a pass that is under way has ended.
pub async fn pause(length: Duration) -> Result<Timestamp> {
    let end = i64::try_from(length.as_secs())
        .ok()
        .and_then(|seconds| Timestamp::now().as_second().checked_add(seconds + 1));
    let until = end.and_then(|end| Timestamp::from_second(end).ok()).ok_or_else(|| {
        Problem::new(
            "cannot pause for that long",
            "it would end after the year 9999",
            "Set spec.repair.mode instead.",
        )
    })?;
    let _lock = session::take(paths::CONVERGE_LOCK, "nodegraft repair").await?;
    files::make_directory(Path::new(paths::STATE_DIR), 0o700)?;
    store::save(Path::new(PAUSE), FORMAT, &Pause { until }).map(|()| until)
}

pub fn resume() -> Result<()> {
    files::remove(Path::new(PAUSE))
}

pub fn retire(source: Source) -> Result<()> {
    match retirement() {
        Some(_) => Ok(()),
        None => {
            let retired = Retired { at: Timestamp::now(), source: Some(source) };
            store::save(Path::new(RETIRED), FORMAT, &retired)
        }
    }
}

pub fn retirement() -> Option<Problem> {
    let Retired { at, source } = store::load(Path::new(RETIRED), FORMAT).ok()??;
    let (news, way_back) = match source.unwrap_or(Source::Cluster) {
        Source::Hub => (
            "the hub said that an administrator has revoked its name",
            "run `nodegraft hub allow NAME` on the hub, then `nodegraft init` here",
        ),
        Source::Ssm => (
            "SSM said that its instance has been deregistered",
            "run `nodegraft init --new-identity` with a new activation",
        ),
        Source::Cluster => (
            "an administrator ran `nodegraft remove --node`",
            "run `nodegraft init`, which says if it needs `hub allow` or a new identity first",
        ),
    };
    Some(Problem::new(
        "this node has been removed from its cluster",
        format!("at {at:.0} {news}, so kubelet is kept stopped and nothing is repaired"),
        format!("Run `nodegraft uninstall`. Or, to join again, {way_back}."),
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        kit::formats::assert_kept::<super::Pause>("1/pause.json");
        kit::formats::assert_kept::<super::Retired>("1/retired.json");
    }
}
