//! The health checks of the node's services.

use std::path::Path;
use std::time::Duration;

use artifacts::files;
use host::images;
use host::units::{self, Unit};
use model::components::containerd;
use model::config::Kubelet;
use model::resource::Probe;
use model::{Problem, Result, paths};
use net::Http;
use overlay::control::{self, Request, Status};
use tokio::time::{sleep, timeout};

use super::torn_state;
use crate::state::NodeSnapshot;

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long kubelet may take to register its Node.
pub const REGISTRATION: Duration = Duration::from_secs(10);

/// Fails with the service's answer, or with why there was none.
pub async fn check(probe: &Probe, local: &Http) -> Result<(), String> {
    let cause = |problem: Problem| problem.cause;
    match probe {
        Probe::Kubelet(kubelet) => kubelet_health(local, kubelet).await,
        Probe::Cri => {
            let databases = containerd::databases(&images::sandbox_settings());
            if torn_state::any_is_rebuildable(&databases).await {
                return Err("one of its databases is torn".into());
            }
            images::health().await
        }
        Probe::FirewallSocket => firewall::control::status().await.map(drop).map_err(cause),
        Probe::OverlaySocket => overlay_status().await.map(drop).map_err(cause),
    }
}

/// What a service that passes its check has failed to keep in the cluster.
pub fn lack_in_cluster(
    probe: &Probe,
    snapshot: Option<&NodeSnapshot>,
    running_for: Duration,
) -> Option<&'static str> {
    let node_is_gone = matches!(snapshot, Some(Ok(None))) && running_for > REGISTRATION;
    (matches!(probe, Probe::Kubelet(_)) && node_is_gone).then_some("its Node object is gone")
}

/// For a service that tells systemd that it is up before it can be used.
pub async fn until_serving(probe: &Probe) -> Result<()> {
    if *probe == Probe::Cri { images::wait_until_serving().await } else { Ok(()) }
}

/// For a service that does not tell systemd at all.
pub async fn comes_up(probe: &Probe) -> Result<()> {
    if let Probe::Kubelet(kubelet) = probe { kubelet_comes_up(kubelet).await } else { Ok(()) }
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
    for path in drop_ins.iter().flatten().filter(|path| path.extension() == Some("conf".as_ref())) {
        running.add_drop_in(&files::read(path).ok().flatten().unwrap_or_default());
    }
    match health_url(&running) {
        actual if actual == configured => Err(answer),
        actual => ask(http, actual.as_deref()).await,
    }
}

fn health_url(kubelet: &Kubelet) -> Option<String> {
    let ports = model::preflight::kubelet_ports(kubelet);
    let (mut address, _) = ports.into_iter().find(|(_, key)| *key == "healthzPort")?;
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    Some(format!("http://{address}/healthz"))
}

async fn ask(http: &Http, url: Option<&str>) -> Result<(), String> {
    let Some(url) = url else { return Ok(()) };
    match timeout(TIMEOUT, http.send(http.get(url))).await {
        Ok(Ok(reply)) if reply.status().is_success() => Ok(()),
        Ok(Ok(reply)) => Err(format!("HTTP {}", reply.status())),
        Ok(Err(problem)) => Err(problem.cause),
        Err(_) => Err(format!("no answer in {} s", TIMEOUT.as_secs())),
    }
}

/// kubelet does not tell systemd when it is up, so its health port is asked.
pub async fn until_healthy(kubelet: &Kubelet) -> Result<()> {
    let http = Http::local()?;
    while kubelet_health(&http, kubelet).await.is_err() {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Fails if a kubelet that has just been started exits. One that is only slow is left to the next reconcile.
async fn kubelet_comes_up(kubelet: &Kubelet) -> Result<()> {
    tokio::select! {
        healthy = timeout(Duration::from_secs(15), until_healthy(kubelet)) => healthy.unwrap_or(Ok(())),
        problem = units::exit_of(paths::KUBELET_UNIT) => Err(problem),
    }
}

/// Asking starts the service if it is stopped.
pub async fn overlay_status() -> Result<Status> {
    const FIX: &str = "Check `systemctl status nodegraft-overlay`.";
    let answer = timeout(TIMEOUT, control::ask(paths::OVERLAY_SOCKET, &Request::Status, FIX)).await;
    answer.unwrap_or_else(|_| {
        Err(Problem::new(
            "the overlay's service is silent",
            format!("no answer in {} s", TIMEOUT.as_secs()),
            FIX,
        ))
    })
}

/// `None` unless its service runs: asking would start one that someone has stopped.
pub async fn running_overlay() -> Option<Status> {
    let sign = host::watch::invocation_link(paths::OVERLAY_UNIT);
    let running = sign.is_symlink() || Unit::look_up(paths::OVERLAY_UNIT).await.ok()?.is_running();
    if running { overlay_status().await.ok() } else { None }
}
