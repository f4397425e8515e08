//! What the service does for kubelet while the API server is out of reach.

use std::path::Path;
use std::time::Duration;

use engine::discover::uplink::{self, Adapter};
use engine::state::StateDir;
use model::autonomy::AutonomySettings;
use model::{Problem, Result};
use tokio::time::{Instant, sleep};

use crate::kubelet;
use crate::saved::{Key, Kind, Store};
use crate::stand_in::{SavedApi, Server};
use crate::status::Status;

const POLL: Duration = Duration::from_secs(5);

/// `began` is `None` if the API server has not answered since the service started. `decided` is called
/// once kubelet may start.
pub async fn serve(
    directory: &Path,
    settings: &AutonomySettings,
    status: &Status,
    began: Option<Instant>,
    decided: impl Fn(),
) -> ! {
    let api = SavedApi { store: Store::open(directory), settings };
    let pods = api.store.keys(Kind::Pod).count();
    loop {
        let opened = open(&api).await;
        status.update(|status| {
            status.saved_pods = Some(pods);
            status.problem = opened.as_ref().err().cloned();
        });
        decided();
        if let Ok(server) = opened {
            tracing::warn!(
                "the API server is out of reach, so kubelet is offered the {pods} saved pods"
            );
            tokio::join!(server.serve(&api), move_kubelet_if_needed(&api, began));
        }
        // At a boot, the adapter may get its address late.
        sleep(POLL).await;
    }
}

async fn open(api: &SavedApi<'_>) -> Result<Server> {
    check_may_serve(api).map_err(|problem| problem.during("the saved pods are not started"))?;
    let server = Server::bind().await?;
    kubelet::use_stand_in(&server.kubeconfig)?;
    Ok(server)
}

/// Without the cluster, nothing could tell a copy of this disk that the original is running.
fn check_may_serve(api: &SavedApi<'_>) -> Result<()> {
    StateDir::system().check_not_retired()?;
    identity::check_is_no_clone()?;
    let fix = "They start once the API server answers.";
    if uplink::adapter()? == Adapter::Other {
        let cause = "it lacks the network adapter that the node has joined with";
        return Err(Problem::new("this machine may be a copy of the node", cause, fix));
    }
    match api.store.get(&Key::new(Kind::Node, "", &api.settings.node_name))? {
        Some(_) => Ok(()),
        None => Err(Problem::new(
            "nothing is saved",
            "the node has had no pod since autonomy was enabled",
            fix,
        )),
    }
}

/// At most once, since a unit of the owner's may not pass our flags on.
async fn move_kubelet_if_needed(api: &SavedApi<'_>, began: Option<Instant>) {
    let always_pulls = api.has_pod_that_always_pulls();
    loop {
        if let Ok(Some(running)) = kubelet::look().await {
            if running.needs_stand_in(began.map(|began| began.elapsed()), always_pulls) {
                tracing::info!("restarting kubelet on the saved pods");
                return kubelet::restart().await;
            }
            if running.is_on_stand_in {
                return;
            }
        }
        sleep(POLL).await;
    }
}
