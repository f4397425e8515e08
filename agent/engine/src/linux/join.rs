//! The steps of a join, and the wait for the Node after it.

use std::sync::Arc;
use std::time::Duration;

use cluster::{Node, NodeClient};
use identity::Intent;
use model::config::Config;
use model::facts::Facts;
use model::health::{RETIRED, State};
use model::plan::Change;
use model::resource::Id;
use model::{Problem, Result, Version, paths};

use super::adoption;
use super::platform::{Linux, LinuxNode};
use crate::discover::{self, Mode, kubeadm};
use crate::health::gpus;
use crate::health::readiness::ReadinessGate;
use crate::ops::Platform;
use crate::ops::join::{self, JoinSteps, Joined};
use crate::services::probe::REGISTRATION;
use crate::state::{LedgerStore, RemovedBy, StateDir, cluster_access};

impl JoinSteps for Linux {
    async fn discover_node(
        &self,
        config: &Config,
        intent: Intent,
        ledger: Arc<LedgerStore>,
        mode: Mode,
    ) -> Result<LinuxNode> {
        discover::join::discover(config, intent, ledger, &self.options, mode).await
    }

    async fn refresh_optional(&self, node: &LinuxNode) -> Result<LinuxNode> {
        let mut node = node.clone();
        node.inputs.facts.nvidia = discover::gpus::find(&node.backend).await;
        if node.backend.access()?.snapshot.is_err() {
            return Ok(node);
        }
        discover::saved::with_fresh_snapshot(node, REGISTRATION).await
    }

    async fn begin_adoption(&self, node: &LinuxNode) -> Result<()> {
        adoption::claim(node).await
    }

    async fn finish_adoption(&self, node: &LinuxNode) -> Result<()> {
        adoption::finish(node).await
    }

    fn adoption_removals(&self, node: &LinuxNode) -> Vec<Change> {
        node.config().map(|config| adoption::removals(node, config)).unwrap_or_default()
    }

    async fn install_client_cert(&self, node: &LinuxNode) -> Result<bool> {
        kubeadm::hand_over(&node.backend).await
    }

    async fn share_credentials(&self, node: &LinuxNode) -> Result<()> {
        node.backend.access()?.identity.share_credentials().await
    }

    async fn clear_removal_mark(&self, node: &LinuxNode) -> Result<()> {
        let access = node.backend.access()?;
        // A `remove` that is at work, or was cut off, has left it.
        if !access.node().is_some_and(|node| node.annotations.contains_key(RETIRED)) {
            Ok(())
        } else if self.in_daemon() {
            self.state().retire(RemovedBy::Cluster)
        } else {
            access.api.annotate(&[(RETIRED, None)]).await
        }
    }
}

pub struct JoinedNode {
    pub node_name: String,
    pub api: NodeClient,
    pub facts: Facts,
    pub config: Config,
    pub kubelet: Option<Version>,
    pub changes: usize,
    /// False where that check was skipped, and has failed.
    pub is_authenticated: bool,
    /// kubelet was started under a Node that already existed, whose status is therefore old.
    status_is_old: bool,
}

impl Linux {
    pub async fn join(&self, config: &Config, intent: Intent) -> Result<JoinedNode> {
        let Joined { node, changes } = join::join(self, config, intent).await?;
        let access = node.backend.access()?;
        let has_started_kubelet =
            changes.iter().any(|change| change.id == Id::unit(paths::KUBELET_UNIT));
        Ok(JoinedNode {
            node_name: access.node_name().to_owned(),
            // The tunnel is up now, so any route round it is left.
            api: cluster_access::client(&access.identity, &access.cluster.connection, None)?,
            facts: node.inputs.facts.clone(),
            config: config.clone(),
            kubelet: node.inputs.release.as_ref().map(|release| release.version),
            changes: changes.len(),
            is_authenticated: access.snapshot.is_ok(),
            status_is_old: has_started_kubelet && access.node().is_some(),
        })
    }
}

impl JoinedNode {
    pub async fn wait(&self, limit: Duration) -> Result<Node> {
        let gate = ReadinessGate {
            api: &self.api,
            name: &self.node_name,
            machine_id: &self.facts.machine_id,
            restarted: self.status_is_old.then_some(&self.config.kubelet),
            version: None,
        };
        let node = gate.wait(limit).await.map_err(unless_uninstalled)?;
        if self.config.nvidia.is_none() {
            return Ok(node);
        }
        Ok(gpus::await_offer(&self.api, &self.facts.nvidia, limit).await?.unwrap_or(node))
    }
}

/// The wait holds no lock, so an uninstall may stop kubelet in the middle of it.
fn unless_uninstalled(problem: Problem) -> Problem {
    match StateDir::system().ledger().map(|ledger| State::of(&ledger)) {
        Ok(State::Removing | State::Absent) => Problem::new(
            "the node has joined, and is being uninstalled again",
            "`nodegraft uninstall` was run meanwhile",
            "To join again, run `nodegraft init` once that has ended.",
        ),
        _ => problem,
    }
}
