//! The steps of an uninstall. The components say what each step removes.

use std::path::Path;
use std::time::Duration;

use host::{images, remove_tree, shims, units};
use identity::Identity;
use model::components::{self, Stage, Teardown, containerd, kubelet};
use model::config::Config;
use model::ledger::Ledger;
use model::paths::{self, AGENT_UNIT, CONTAINERD_UNIT};
use model::resource::{Id, Kind};
use model::uninstall::Removal;
use model::{Result, removal};
use net::Http;

use super::adoption;
use super::platform::Linux;
use crate::discover::{enrolment, nodeadm};
use crate::ops::Platform;
use crate::ops::uninstall::UninstallSteps;
use crate::resources::{HostContext, dispatch};
use crate::services::cleanup;
use crate::state::{StateDir, backups, saved_config};

impl UninstallSteps for Linux {
    fn check_is_ours(&self) -> Result<()> {
        nodeadm::check_is_adopted("uninstall")
    }

    fn node_name(&self, ledger: &Ledger) -> Option<String> {
        let identity = ledger
            .profile
            .clone()
            .map_or_else(Identity::saved, |profile| Identity::of(profile, &host::proxy::saved()))
            .ok()?;
        Some(identity.profile().node_name.clone())
    }

    fn has_pods(&self, ledger: &Ledger) -> bool {
        has_pods(ledger)
    }

    async fn running_workloads(&self) -> Result<Vec<String>> {
        images::workloads().await
    }

    async fn deregister(&self) -> Result<()> {
        identity::deregister(&Http::public(&host::proxy::saved())?).await
    }

    async fn revive_runtime(&self) {
        revive_runtime().await;
    }

    async fn runtime_is_shared(&self, ledger: &Ledger) -> Option<bool> {
        if containerd::is_ours(ledger) { images::has_other_users().await } else { Some(false) }
    }

    async fn stop_node(&self, ledger: &Ledger, removal: &Removal) -> Result<()> {
        stop_node(ledger, removal).await
    }

    async fn remove_residue(&self, ledger: &Ledger, removal: &Removal) -> Result<()> {
        identity::withdraw_credentials().await?;
        remove_residue(Stage::Reverted, ledger, removal).await
    }

    async fn remove_self(&self, backend: &HostContext) -> Result<bool> {
        remove_self(backend).await
    }

    fn remove_state(&self) -> Result<bool> {
        remove_state()
    }

    fn empty_cache(&self) -> Result<()> {
        remove_tree::remove(&self.state().path(paths::CACHE)).map(drop)
    }
}

async fn revive_runtime() {
    if images::health().await.is_err() {
        units::kill(CONTAINERD_UNIT).await;
        if units::restart(CONTAINERD_UNIT, None).await.is_ok() {
            let _ = images::wait_until_serving().await;
        }
    }
}

fn config(ledger: &Ledger) -> Option<Config> {
    saved_config::last_known_good(ledger).or_else(|| StateDir::system().config_file().ok()?)
}

fn has_pods(ledger: &Ledger) -> bool {
    let pods = kubelet::root_directory(config(ledger).as_ref()).join("pods").read_dir();
    pods.is_ok_and(|mut all| all.next().is_some())
}

async fn remove_residue(stage: Stage, ledger: &Ledger, removal: &Removal) -> Result<()> {
    let config = config(ledger);
    let teardown = Teardown { ledger, removal, config: config.as_ref() };
    for residue in components::residue(stage, &teardown) {
        cleanup::run(&residue).await?;
    }
    Ok(())
}

/// Says whether containerd runs none any more.
async fn remove_known_pods() -> bool {
    for _ in 0..2 {
        if let Err(problem) = images::remove_pods().await {
            tracing::debug!("{}", problem.one_line());
        }
        if images::any_pod_runs().await == Ok(false) {
            return true;
        }
    }
    false
}

/// A pod that kubelet had just asked for may still be starting, so one try is not always enough.
async fn stop_pods() -> Result<()> {
    let mut stopped = Ok(());
    for _ in 0..10 {
        if remove_known_pods().await {
            // What is left has only just started, and systemd would wait 90 s for it to heed a signal.
            units::kill_all("kubepods.slice").await;
        }
        // This ends whatever containerd could not.
        stopped = units::stop("kubepods.slice").await;
        if stopped.is_ok() && shims::of_pods().is_empty() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    shims::kill_empty();
    stopped
}

/// Nothing is deleted until every pod has stopped and every volume is unmounted.
async fn stop_node(ledger: &Ledger, removal: &Removal) -> Result<()> {
    remove_residue(Stage::BeforePods, ledger, removal).await?;
    tracing::info!("stopped kubelet");
    if ledger.entries.contains_key(&Id::file(model::adoption::TRACKER)) {
        adoption::stop_helper().await?;
    }
    if has_pods(ledger) {
        revive_runtime().await;
    }
    stop_pods().await?;
    tracing::info!("stopped the pods");

    remove_residue(Stage::AfterPods, ledger, removal).await?;
    tracing::info!("removed the pods' volumes, kubelet's state and kube-proxy's rules");

    if let Some(name) = &removal.node_name {
        enrolment::leave(name).await;
    }
    remove_residue(Stage::Disconnected, ledger, removal).await
}

async fn remove_self(context: &HostContext) -> Result<bool> {
    let ledger = context.ledger.read(Ledger::clone);
    let mut last_files = removal::plan(&ledger, false);
    last_files.retain(|change| removal::is_last(&change.id) && change.id.kind == Kind::File);
    let has_systemd = units::is_booted();
    if has_systemd && !context.in_daemon {
        units::stop(AGENT_UNIT).await?;
    }
    remove_tree::clear(Path::new(paths::STATE_DIR), |name| {
        components::is_own_state(name) && !name.starts_with("ledger")
    })?;
    // From here a boot no longer helps, so nothing slow comes between these.
    units::disable(AGENT_UNIT)?;
    for change in &last_files {
        dispatch::revert(context, &change.id, &ledger.entries[&change.id]).await?;
    }
    let kept_backups = remove_state();
    let reloaded = if has_systemd { units::reload().await } else { Ok(()) };
    // A daemon that lived on would join again from a configuration that is the owner's.
    if context.in_daemon {
        units::stop_later(AGENT_UNIT).await;
    }
    let kept_backups = reloaded.and(kept_backups)?;
    tracing::info!("removed nodegraft's service and state");
    Ok(kept_backups)
}

fn remove_state() -> Result<bool> {
    let kept_backups = backups::delete_restored()?;
    remove_tree::clear(Path::new(paths::STATE_DIR), components::is_own_state)?;
    // The locks stay, for whoever is waiting on them.
    remove_tree::clear(Path::new(paths::RUN_DIR), |name| !name.ends_with(".lock"))?;
    Ok(kept_backups)
}
