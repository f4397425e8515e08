//! The wait for the Node after a reconcile.

use std::time::Duration;

use cluster::{Node, NodeClient, Readiness};
use host::{detect, units};
use model::config::Kubelet;
use model::{Problem, Result, Version, paths};
use tokio::time::timeout;

use crate::resources::probe::until_healthy;

pub struct Awaited<'a> {
    pub api: &'a NodeClient,
    pub name: &'a str,
    pub machine_id: &'a str,
    /// Given where kubelet was started under a Node that already existed, whose status is old.
    pub restarted: Option<&'a Kubelet>,
    pub version: Option<Version>,
}

impl Awaited<'_> {
    /// Gives the Node once it is Ready, or once all that it lacks is a pod network that nobody has
    /// begun to set up. It fails as soon as kubelet exits.
    pub async fn wait(&self, limit: Duration) -> Result<Node> {
        let mut latest = "kubelet has not registered it".to_owned();
        let settled = async {
            if let Some(kubelet) = self.restarted {
                "kubelet has not passed its health check".clone_into(&mut latest);
                until_healthy(kubelet).await?;
            }
            let judge = |news: Result<&Node, Problem>| {
                let lack = match news {
                    Ok(node) => self.lack(node),
                    Err(problem) => Some(format!("{}: {}", problem.what, problem.cause)),
                };
                lack.map(|lack| latest = lack).is_none()
            };
            Ok(self.api.watch(judge).await)
        };
        tokio::select! {
            outcome = timeout(limit, settled) => outcome.unwrap_or_else(|_| Err(Problem::new(
                format!("the node {} is not Ready after {} s", self.name, limit.as_secs()),
                latest,
                "kubelet keeps trying; see `journalctl -u kubelet`. Run `nodegraft init` to wait again.",
            ))),
            problem = units::exit_of(paths::KUBELET_UNIT) => Err(problem),
        }
    }

    fn lack(&self, node: &Node) -> Option<String> {
        Some(match &node.readiness {
            _ if self.restarted.is_some() && node.info.machine_id != self.machine_id => {
                "another machine reports under this node's name".into()
            }
            _ if self.version.is_some() && node.kubelet() != self.version => {
                format!("it reports kubelet {}", node.info.kubelet_version)
            }
            Readiness::Ready => return None,
            Readiness::LacksNetwork if !detect::has_cni_config() => return None,
            Readiness::LacksNetwork => {
                format!("the pod network in {} does not work", paths::CNI_CONFIG_DIR)
            }
            Readiness::NotReady(why) => why.clone(),
        })
    }
}
