//! What the service does for kubelet while the API server is out of reach.

use std::path::Path;
use std::time::Duration;

use engine::state::StateDir;
use host::images;
use model::autonomy::AutonomySettings;
use model::{Problem, Result};
use tokio::time::{Instant, sleep};

use crate::saved::{Key, Kind, Store};
use crate::stand_in::{SavedApi, Server};
use crate::status::Status;
use crate::{adapters, kubelet};

const POLL: Duration = Duration::from_secs(5);

/// `last_contact` is by [`kubelet::contact_until`]. `decided` is called once kubelet may start.
pub async fn serve(
    directory: &Path,
    settings: &AutonomySettings,
    status: &Status,
    last_contact: Option<Instant>,
    decided: impl Fn(),
) -> ! {
    let api = SavedApi::new(Store::open(directory), settings);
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
            tokio::join!(server.serve(&api), move_kubelet_if_needed(&api, last_contact));
        }
        // At a boot, an adapter may appear late.
        sleep(POLL).await;
    }
}

async fn open(api: &SavedApi<'_>) -> Result<Server> {
    check_may_serve(api).map_err(|problem| problem.during("the saved pods are not started"))?;
    let server = Server::bind().await?;
    kubelet::use_stand_in(&server.kubeconfig)?;
    Ok(server)
}

fn check_may_serve(api: &SavedApi<'_>) -> Result<()> {
    StateDir::system().check_not_retired()?;
    identity::check_is_no_clone()?;
    adapters::check_is_same_machine()?;
    match api.store.get(&Key::new(Kind::Node, "", &api.settings.node_name))? {
        Some(_) => Ok(()),
        None => Err(Problem::new(
            "nothing is saved",
            "the node has had no pod since autonomy was enabled",
            "They start once the API server answers.",
        )),
    }
}

/// At most once, since a unit of the owner's may not pass our flags on.
async fn move_kubelet_if_needed(api: &SavedApi<'_>, last_contact: Option<Instant>) {
    let always_pulling = api.containers_that_always_pull();
    loop {
        if let Ok(Some(running)) = kubelet::look().await {
            let awaits_registry = !always_pulling.is_empty()
                && images::running_containers()
                    .await
                    .is_ok_and(|up| !always_pulling.is_subset(&up));
            if running.needs_stand_in(last_contact.map(|at| at.elapsed()), awaits_registry) {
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
