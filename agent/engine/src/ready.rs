//! The wait for the Node, after the pass.

use std::time::Duration;

use cluster::{Node, Readiness};
use host::net::Http;
use host::{detect, units};
use model::config::Kubelet;
use model::{Problem, Result, paths};

use crate::join::Joined;

impl Joined {
    /// Gives the Node once it is Ready, or once all that it lacks is a pod network that nobody has
    /// begun to set up. It fails as soon as kubelet exits.
    pub async fn wait(&self, limit: Duration) -> Result<Node> {
        let mut latest = "kubelet has not registered it".to_owned();
        let settled = async {
            if self.status_is_old {
                "kubelet has not passed its health check".clone_into(&mut latest);
                healthy(&self.config.kubelet).await?;
            }
            let judge = |news: Result<&Node, Problem>| {
                latest = match news {
                    Err(problem) => format!("{}: {}", problem.what, problem.cause),
                    Ok(node)
                        if self.status_is_old && node.info.machine_id != self.facts.machine_id =>
                    {
                        "another machine reports under this node's name".into()
                    }
                    Ok(node) => match &node.readiness {
                        Readiness::Ready => return true,
                        Readiness::LacksNetwork if !detect::has_cni_config() => return true,
                        Readiness::LacksNetwork => {
                            format!("the pod network in {} does not work", paths::CNI_CONFIG_DIR)
                        }
                        Readiness::NotReady(why) => why.clone(),
                    },
                };
                false
            };
            Ok(self.api.watch(judge).await)
        };
        tokio::select! {
            outcome = tokio::time::timeout(limit, settled) => outcome.unwrap_or_else(|_| Err(Problem::new(
                format!("the node {} is not Ready after {} s", self.node_name, limit.as_secs()),
                latest,
                "kubelet keeps trying; see `journalctl -u kubelet`. Run `nodegraft init` to wait again.",
            ))),
            problem = units::exit_of(paths::KUBELET_UNIT) => Err(problem),
        }
    }
}

/// kubelet does not tell systemd when it is up, so its health port is asked.
async fn healthy(kubelet: &Kubelet) -> Result<()> {
    let port = kubelet.setting("healthz-port", "healthzPort").unwrap_or_else(|| "10248".into());
    let address = kubelet.setting("healthz-bind-address", "healthzBindAddress");
    let on_loopback = matches!(address.as_deref(), None | Some("127.0.0.1" | "0.0.0.0" | "::"));
    if port == "0" || !on_loopback {
        return Ok(());
    }
    let (http, url) = (Http::local()?, format!("http://127.0.0.1:{port}/healthz"));
    while !http.send(http.get(&url)).await.is_ok_and(|reply| reply.status().is_success()) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}
