//! What an upgrade is given, and what it gives.

use std::collections::BTreeMap;
use std::time::Duration;

use model::config::Config;
use model::drain::Deletions;
use model::ledger::Ledger;
use model::plan::Step;
use model::upgrade::Pins;
use model::{Digest, Problem, Result, Version, workload};

use crate::discover::{Mode, UpgradeRequest};
use crate::ops::platform::{Node, Platform};

pub trait UpgradeSteps: Platform {
    /// `node` is at `from`. It refuses a move that the version skew policy forbids.
    async fn discover_destination(
        &self,
        node: &Node<Self>,
        from: &Pins,
        request: &UpgradeRequest,
        mode: Mode,
    ) -> Result<Pins>;

    /// Fills the cache with both sides, so that a rollback needs no network. Gives the digests by URL.
    async fn download(
        &self,
        from: &Node<Self>,
        to: &Node<Self>,
    ) -> Result<BTreeMap<String, Digest>>;

    /// Has the new kubelet read its flags. The caller holds the converge lock.
    async fn try_kubelet(&self, to: &Node<Self>, digests: &BTreeMap<String, Digest>) -> Result<()>;

    /// Returns once the node is healthy at its new version, and has stayed so for a moment.
    async fn await_healthy(&self, node: &Node<Self>, limit: Duration) -> Result<(), Setback>;

    /// The configuration as it may be saved.
    fn without_spent_code(&self, config: &Config) -> Config;

    /// Deletes the downloads of the side that the node has left.
    fn prune_downloads(&self, ledger: &Ledger);
}

pub enum Setback {
    Failed(Problem),
    /// It says nothing about the software, as when the API server is away. The phase is tried again
    /// later.
    Inconclusive(Problem),
}

pub struct UpgradeOptions {
    pub request: UpgradeRequest,
    pub cordon: bool,
    pub evict: bool,
    pub may_delete: Deletions,
    /// For the downloads and the drain together.
    pub timeout: Duration,
    pub ready_timeout: Duration,
}

pub struct Upgraded {
    pub name: String,
    pub from: Version,
    pub to: Version,
    pub changed: bool,
}

/// What an upgrade would do.
pub struct Planned {
    pub outcome: Upgraded,
    pub changes: Vec<Step>,
    /// Each `namespace/name`.
    pub evictions: Vec<String>,
}

impl Planned {
    pub fn summary(&self) -> String {
        let Upgraded { from, to, .. } = &self.outcome;
        match &self.evictions[..] {
            [] => format!("would move from {from} to {to}, and evict no pod"),
            pods => format!("would move from {from} to {to}, and evict {}", workload::names(pods)),
        }
    }
}
