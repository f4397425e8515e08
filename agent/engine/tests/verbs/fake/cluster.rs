//! The API server.

use model::Result;
use model::health::Event;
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
            let on_node = &mut world.node.as_mut().unwrap().annotations;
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

    async fn post(&self, event: &Event) -> Result<()> {
        self.reach()?;
        self.0.world().events.push(event.clone());
        Ok(())
    }
}
