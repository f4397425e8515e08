//! Health calls, and the wait for the Node after a pass.

use std::path::Path;
use std::time::Duration;

use cluster::{Node, NodeClient, Readiness};
use host::net::Http;
use host::units::{self, Unit};
use host::{detect, files};
use model::config::Kubelet;
use model::health::State;
use model::{Problem, Result, Version, paths};
use overlay::control::{self, Request, Status};
use tokio::time::{sleep, timeout};

use crate::book;
use crate::join::Joined;

const ANSWER: Duration = Duration::from_secs(5);

pub struct Awaited<'a> {
    pub api: &'a NodeClient,
    pub name: &'a str,
    pub machine_id: &'a str,
    /// Given where kubelet was started under a Node that already existed, whose status is old.
    pub restarted: Option<&'a Kubelet>,
    pub version: Option<Version>,
}

impl Joined {
    pub async fn wait(&self, limit: Duration) -> Result<Node> {
        let awaited = Awaited {
            api: &self.api,
            name: &self.node_name,
            machine_id: &self.facts.machine_id,
            restarted: self.status_is_old.then_some(&self.config.kubelet),
            version: None,
        };
        let node = awaited.wait(limit).await.map_err(unless_uninstalled)?;
        if self.config.nvidia.is_none() {
            return Ok(node);
        }
        Ok(crate::gpus::await_offer(&self.api, &self.facts.nvidia, limit).await?.unwrap_or(node))
    }
}

/// The wait holds no lock, so an uninstall may stop kubelet in the middle of it.
fn unless_uninstalled(problem: Problem) -> Problem {
    match book::peek().map(|ledger| State::of(&ledger)) {
        Ok(State::Removing | State::Absent) => Problem::new(
            "the node has joined, and is being uninstalled again",
            "`nodegraft uninstall` was run meanwhile",
            "To join again, run `nodegraft init` once that has ended.",
        ),
        _ => problem,
    }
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

/// A kubelet whose health port is switched off counts as healthy. Where the configured port fails,
/// a user's own drop-in may have moved it.
pub async fn kubelet_health(http: &Http, kubelet: &Kubelet) -> Result<(), String> {
    let configured = health_url(kubelet);
    let Err(answer) = ask(http, configured.as_deref()).await else { return Ok(()) };
    let unit = Unit::look_up(paths::KUBELET_UNIT).await.unwrap_or_default();
    if !unit.is_running() {
        return Err(answer);
    }
    let mut running = kubelet.started_with(&unit.arguments());
    let drop_ins = running.flag("config-dir").map(|folder| files::list(Path::new(folder)));
    for path in drop_ins.iter().flatten().filter(|one| one.extension() == Some("conf".as_ref())) {
        running.add_drop_in(&files::read(path).ok().flatten().unwrap_or_default());
    }
    match health_url(&running) {
        actual if actual == configured => Err(answer),
        actual => ask(http, actual.as_deref()).await,
    }
}

fn health_url(kubelet: &Kubelet) -> Option<String> {
    let port = kubelet.setting("healthz-port", "healthzPort").unwrap_or_else(|| "10248".into());
    let host = match kubelet.setting("healthz-bind-address", "healthzBindAddress").as_deref() {
        _ if port == "0" => return None,
        None | Some("0.0.0.0" | "::") => "127.0.0.1".into(),
        Some(address) if address.contains(':') => format!("[{address}]"),
        Some(address) => address.to_owned(),
    };
    Some(format!("http://{host}:{port}/healthz"))
}

async fn ask(http: &Http, url: Option<&str>) -> Result<(), String> {
    let Some(url) = url else { return Ok(()) };
    match timeout(ANSWER, http.send(http.get(url))).await {
        Ok(Ok(reply)) if reply.status().is_success() => Ok(()),
        Ok(Ok(reply)) => Err(format!("HTTP {}", reply.status())),
        Ok(Err(problem)) => Err(problem.cause),
        Err(_) => Err(format!("no answer in {} s", ANSWER.as_secs())),
    }
}

/// kubelet does not tell systemd when it is up, so its health port is asked.
async fn until_healthy(kubelet: &Kubelet) -> Result<()> {
    let http = Http::local()?;
    while kubelet_health(&http, kubelet).await.is_err() {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Fails if a kubelet that has just been started exits. One that is only slow is left to the next pass.
pub async fn kubelet_comes_up(kubelet: &Kubelet) -> Result<()> {
    tokio::select! {
        healthy = timeout(Duration::from_secs(15), until_healthy(kubelet)) => healthy.unwrap_or(Ok(())),
        problem = units::exit_of(paths::KUBELET_UNIT) => Err(problem),
    }
}

/// Asking starts the service if it is stopped.
pub async fn overlay_status() -> Result<Status> {
    const FIX: &str = "Check `systemctl status nodegraft-overlay`.";
    let answer = timeout(ANSWER, control::ask(paths::OVERLAY_SOCKET, &Request::Status, FIX)).await;
    answer.unwrap_or_else(|_| {
        Err(Problem::new(
            "the overlay's service is silent",
            format!("no answer in {} s", ANSWER.as_secs()),
            FIX,
        ))
    })
}
