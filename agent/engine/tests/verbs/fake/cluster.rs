//! The API server.

use std::time::Duration;

use cluster::node_groups::NodeGroup;
use model::Result;
use model::group::{NODE_STATE, NodeState};
use model::health::Event;
use model::rollout::{PROGRESS, REQUEST, RolloutProgress};
use model::workload::Workload;
use nodegraft_engine::state::{ClusterApi, NodeSnapshot};

use super::process::Process;
use super::world::problem;

pub struct FakeCluster(pub Process);

impl FakeCluster {
    fn reach(&self) -> Result<()> {
        if self.0.world().faults.api_is_down {
            Err(problem("the API server is down"))
        } else {
            Ok(())
        }
    }
}

impl ClusterApi for FakeCluster {
    async fn node(&self) -> NodeSnapshot {
        self.reach()?;
        Ok(self.0.world().node.clone())
    }

    async fn workloads(&self) -> Result<Vec<Workload>> {
        self.reach()?;
        Ok(self.0.world().pods.clone())
    }

    async fn left_of(&self, earlier: &[Workload]) -> Result<Vec<Workload>> {
        let mut left = self.workloads().await?;
        left.retain(|pod| earlier.iter().any(|first| first.uid == pod.uid));
        Ok(left)
    }

    async fn evict(&self, pod: &Workload, dry_run: bool) -> Result<Option<String>> {
        self.reach()?;
        if self.0.world().faults.protected_pods.contains(&pod.name) {
            return Ok(Some("its budget allows none".into()));
        }
        if !dry_run {
            let name = format!("evict {}", pod.name);
            self.0.effect(name, |world| world.pods.retain(|other| other != pod)).await;
        }
        Ok(None)
    }

    async fn cordon(&self, unschedulable: bool) -> Result<()> {
        self.reach()?;
        if !unschedulable && self.0.world().faults.uncordon_fails {
            return Err(problem("the API server refuses the patch"));
        }
        let name = if unschedulable { "cordon" } else { "uncordon" };
        self.0.effect(name.into(), |world| world.set_cordoned(unschedulable)).await;
        Ok(())
    }

    async fn annotate(&self, annotations: &[(&str, Option<String>)]) -> Result<()> {
        self.reach()?;
        let annotate = |world: &mut super::World| {
            let on_node = world.annotations();
            for (key, value) in annotations {
                match value {
                    Some(value) => on_node.insert((*key).into(), value.clone()),
                    None => on_node.remove(*key),
                };
            }
        };
        self.0.effect("annotate".into(), annotate).await;
        Ok(())
    }

    async fn delete(&self, pod: &Workload, grace: Duration) -> Result<()> {
        self.reach()?;
        let name = format!("delete {} with {} s", pod.name, grace.as_secs());
        self.0.effect(name, |world| world.pods.retain(|other| other != pod)).await;
        Ok(())
    }

    async fn group(&self, name: &str) -> Result<Option<NodeGroup>> {
        self.reach()?;
        Ok(self.0.world().group.clone().filter(|group| group.name() == name))
    }

    async fn answer(
        &self,
        request: &str,
        outcome: &RolloutProgress,
        state: Option<&NodeState>,
    ) -> Result<()> {
        let mut changes = vec![(PROGRESS, Some(outcome.annotation()))];
        changes.extend(state.map(|state| (NODE_STATE, Some(state.annotation()))));
        if self.0.world().annotations().get(REQUEST).is_some_and(|now| now == request) {
            changes.push((REQUEST, None));
        }
        self.annotate(&changes).await
    }

    async fn post(&self, event: &Event) -> Result<()> {
        self.reach()?;
        self.0.world().events.push(event.clone());
        Ok(())
    }
}
