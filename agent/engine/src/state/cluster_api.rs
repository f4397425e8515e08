//! The calls to the API server that the verbs make themselves.

use std::time::Duration;

use cluster::node_groups::NodeGroup;
use cluster::{Node, NodeClient};
use model::group::NodeState;
use model::health::Event;
use model::rollout::RolloutProgress;
use model::workload::Workload;
use model::{Problem, Result};

/// How long work that does not need the API server waits for it.
pub const API_TIMEOUT: Duration = Duration::from_secs(3);

/// The Node, `None` if there is none, or why the API server could not be asked.
pub type NodeSnapshot = Result<Option<Node>>;

/// Each is about this machine's own Node. [`NodeClient`] has the details.
pub trait ClusterApi {
    async fn node(&self) -> NodeSnapshot;
    async fn workloads(&self) -> Result<Vec<Workload>>;
    async fn left_of(&self, earlier: &[Workload]) -> Result<Vec<Workload>>;
    /// Gives the reason if the eviction is refused.
    async fn evict(&self, pod: &Workload, dry_run: bool) -> Result<Option<String>>;
    async fn delete(&self, pod: &Workload, grace: Duration) -> Result<()>;
    async fn cordon(&self, unschedulable: bool) -> Result<()>;
    async fn annotate(&self, annotations: &[(&str, Option<String>)]) -> Result<()>;
    async fn post(&self, event: &Event) -> Result<()>;
    async fn group(&self, name: &str) -> Result<Option<NodeGroup>>;
    async fn answer(
        &self,
        request: &str,
        outcome: &RolloutProgress,
        state: Option<&NodeState>,
    ) -> Result<()>;
}

impl ClusterApi for NodeClient {
    async fn node(&self) -> NodeSnapshot {
        Self::node(self).await
    }

    async fn workloads(&self) -> Result<Vec<Workload>> {
        Self::workloads(self).await
    }

    async fn left_of(&self, earlier: &[Workload]) -> Result<Vec<Workload>> {
        Self::left_of(self, earlier).await
    }

    async fn evict(&self, pod: &Workload, dry_run: bool) -> Result<Option<String>> {
        Self::evict(self, pod, dry_run).await
    }

    async fn cordon(&self, unschedulable: bool) -> Result<()> {
        Self::cordon(self, unschedulable).await
    }

    async fn annotate(&self, annotations: &[(&str, Option<String>)]) -> Result<()> {
        Self::annotate(self, annotations).await
    }

    async fn post(&self, event: &Event) -> Result<()> {
        Self::post(self, event).await
    }

    async fn delete(&self, pod: &Workload, grace: Duration) -> Result<()> {
        Self::delete(self, pod, grace).await
    }

    async fn group(&self, name: &str) -> Result<Option<NodeGroup>> {
        Self::group(self, name).await
    }

    async fn answer(
        &self,
        request: &str,
        outcome: &RolloutProgress,
        state: Option<&NodeState>,
    ) -> Result<()> {
        Self::answer(self, request, outcome, state).await
    }
}

pub async fn try_get_node(api: &impl ClusterApi) -> NodeSnapshot {
    tokio::time::timeout(API_TIMEOUT, api.node()).await.unwrap_or_else(|_| {
        Err(Problem::new(
            "the API server does not answer",
            format!("the Node did not come in {} s", API_TIMEOUT.as_secs()),
            "`nodegraft debug` finds out why.",
        ))
    })
}
