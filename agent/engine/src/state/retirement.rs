//! The record that an administrator has removed this node from its cluster.

use artifacts::{files, store};
use jiff::Timestamp;
use model::{Problem, Result};
use serde::{Deserialize, Serialize};

use super::dir::StateDir;

const PATH: &str = "/var/lib/nodegraft/retired.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Retired {
    at: Timestamp,
    #[serde(default, rename = "source", skip_serializing_if = "Option::is_none")]
    by: Option<RemovedBy>,
}

/// Who has told the node of its removal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RemovedBy {
    Hub,
    Ssm,
    /// The annotation on its Node.
    #[serde(other)]
    Cluster,
}

impl StateDir {
    /// The first record stands.
    pub fn retire(&self, by: RemovedBy) -> Result<()> {
        if self.retirement().is_some() {
            return Ok(());
        }
        store::save(&self.path(PATH), FORMAT, &Retired { at: Timestamp::now(), by: Some(by) })
    }

    pub fn clear_retirement(&self) -> Result<()> {
        files::remove(&self.path(PATH))
    }

    /// What to tell the operator of a node that has been removed.
    pub fn retirement(&self) -> Option<Problem> {
        let Retired { at, by } = store::load(&self.path(PATH), FORMAT).ok()??;
        let (news, to_rejoin) = match by.unwrap_or(RemovedBy::Cluster) {
            RemovedBy::Hub => (
                "the hub said that an administrator has revoked its name",
                "run `nodegraft hub allow NAME` on the hub, then `nodegraft init` here",
            ),
            RemovedBy::Ssm => (
                "SSM said that its instance has been deregistered",
                "run `nodegraft init --new-identity` with a new activation",
            ),
            RemovedBy::Cluster => (
                "an administrator ran `nodegraft remove --node`",
                "run `nodegraft init`, which says if it needs `hub allow` or a new identity first",
            ),
        };
        Some(Problem::new(
            "this node has been removed from its cluster",
            format!("at {at:.0} {news}, so kubelet is kept stopped and nothing is repaired"),
            format!("Run `nodegraft uninstall`. Or, to join again, {to_rejoin}."),
        ))
    }

    pub fn check_not_retired(&self) -> Result<()> {
        self.retirement().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Retired>("1/retired.json");
    }
}
