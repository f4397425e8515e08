//! The wait for the `node` check to stop failing, after a join or an upgrade of Kubernetes.

use std::time::Duration;

use cluster::{Node, NodeClient};
use host::{detect, progress, units};
use model::config::Kubelet;
use model::health::Outcome;
use model::{Problem, Result, Version, paths};
use tokio::time::timeout;

use super::checks;
use crate::services::probe::until_healthy;

pub struct ReadinessGate<'a> {
    pub api: &'a NodeClient,
    pub name: &'a str,
    pub machine_id: &'a str,
    /// Given where kubelet was started under a Node that already existed, whose status is old.
    pub restarted: Option<&'a Kubelet>,
    pub version: Option<Version>,
}

impl ReadinessGate<'_> {
    /// Gives the Node once it is Ready, or once all that it lacks is a pod network that nobody has
    /// begun to set up. It fails as soon as kubelet exits.
    pub async fn wait(&self, limit: Duration) -> Result<Node> {
        let mut latest = "kubelet has not registered it".to_owned();
        let settled = async {
            if let Some(kubelet) = self.restarted {
                "kubelet has not passed its health check".clone_into(&mut latest);
                until_healthy(kubelet).await?;
            }
            let is_up = |seen: Result<&Node, Problem>| {
                let obstacle = match seen {
                    Ok(node) => self.obstacle(node),
                    Err(problem) => Some(format!("{}: {}", problem.what, problem.cause)),
                };
                let Some(obstacle) = obstacle else { return true };
                latest = obstacle;
                false
            };
            Ok(self.api.watch(is_up).await)
        };
        tokio::select! {
            outcome = progress::while_waiting(timeout(limit, settled)) => outcome.unwrap_or_else(|_| Err(Problem::new(
                format!("the node {} is not Ready after {} s", self.name, limit.as_secs()),
                latest,
                "kubelet keeps trying; see `journalctl -u kubelet`. Run `nodegraft init` to wait again.",
            ))),
            problem = units::exit_of(paths::KUBELET_UNIT) => Err(problem),
        }
    }

    /// Why the Node does not count as up yet.
    fn obstacle(&self, node: &Node) -> Option<String> {
        if self.restarted.is_some() && node.info.machine_id != self.machine_id {
            return Some("another machine reports under this node's name".into());
        }
        if self.version.is_some() && node.kubelet() != self.version {
            return Some(format!("it reports kubelet {}", node.info.kubelet_version));
        }
        if self.version.is_some() && node.info.boot_id != host::kernel::boot_id() {
            return Some("kubelet has not reported since the boot".into());
        }
        match checks::node::readiness(&node.readiness, detect::has_cni_config()) {
            Outcome::Fail(problem) => Some(problem.cause),
            _ => None,
        }
    }
}
