//! What an upgrade is given, and what it gives.

use std::collections::BTreeMap;
use std::time::Duration;

use model::config::{Config, GroupSettings};
use model::drain::Deletions;
use model::group::NodeState;
use model::ledger::Ledger;
use model::plan::Step;
use model::upgrade::Pins;
use model::{Digest, Problem, Result, Version, workload};

use crate::discover::{Mode, UpgradeRequest};
use crate::ops::platform::Node;
use crate::ops::self_test_gate::SelfTestSteps;

pub trait UpgradeSteps: SelfTestSteps {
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

    /// Returns once no package manager is at work.
    async fn await_packages(&self) -> Result<()>;

    /// Returns once the machine has taken the order.
    async fn reboot(&self) -> Result<()>;

    fn node_state(&self, node: &Node<Self>) -> Result<NodeState>;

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
    /// Without one, the software stays as it is.
    pub request: Option<UpgradeRequest>,
    pub reboot: bool,
    /// With this, the node is cordoned and drained only if the change needs that.
    pub turn: Option<TurnOptions>,
    pub cordon: bool,
    pub evict: bool,
    pub may_delete: Deletions,
    /// For the downloads and the drain together.
    pub timeout: Duration,
    pub ready_timeout: Duration,
}

impl UpgradeOptions {
    pub(super) fn config(&self) -> Option<&Config> {
        self.request.as_ref()?.config.as_ref()
    }
}

/// What a node's turn in its NodeGroup adds.
pub struct TurnOptions {
    /// They take the place of the group settings in force.
    pub settings: Option<GroupSettings>,
    pub termination_grace_period: Option<Duration>,
}

pub struct Upgraded {
    pub name: String,
    pub from: Version,
    pub to: Version,
    pub changed: bool,
    /// The machine reboots, and the daemon finishes the job afterwards.
    pub reboots: bool,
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
        let Upgraded { from, to, reboots, .. } = &self.outcome;
        let change = if *reboots { "reboot".into() } else { format!("move from {from} to {to}") };
        match &self.evictions[..] {
            [] => format!("would {change}, and evict no pod"),
            pods => format!("would {change}, and evict {}", workload::names(pods)),
        }
    }
}
