//! The steps of an uninstall.

use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::files;
use host::{images, iptables, mounts, remove_tree, shims, tunnel, units};
use identity::Identity;
use model::Result;
use model::ledger::{Goal, Ledger, Origin};
use model::paths::{
    self, AGENT_UNIT, CONTAINERD_UNIT, KUBELET_UNIT, OVERLAY_SOCKET_UNIT, OVERLAY_UNIT,
};
use model::removal;
use model::resource::{Id, Kind};
use model::uninstall::Removal;
use net::Http;

use super::adoption;
use super::platform::Linux;
use crate::discover::{enrolment, nodeadm};
use crate::ops::Platform;
use crate::ops::uninstall::UninstallSteps;
use crate::resources::{HostContext, revert};
use crate::state::{StateDir, backups, saved_config};

/// Removed with `--force`.
const LEFTOVERS: [&str; 4] =
    ["/var/lib/cni", paths::CNI_CONFIG_DIR, "/var/log/pods", "/var/log/containers"];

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
        if removal::brought_runtime(ledger) { images::has_other_users().await } else { Some(false) }
    }

    async fn stop_node(&self, ledger: &Ledger, removal: &Removal) -> Result<()> {
        stop_node(ledger, removal).await
    }

    async fn remove_residue(&self, ledger: &Ledger, removal: &Removal) -> Result<()> {
        remove_residue(ledger, removal).await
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

fn kubelet_directory(ledger: &Ledger) -> PathBuf {
    let config =
        saved_config::last_known_good(ledger).or_else(|| StateDir::system().config_file().ok()?);
    let stated = config.as_ref().and_then(|config| config.kubelet.flag("root-dir"));
    Path::new("/").join(stated.unwrap_or(paths::KUBELET_DIR))
}

fn has_pods(ledger: &Ledger) -> bool {
    let pods = kubelet_directory(ledger).join("pods").read_dir();
    pods.is_ok_and(|mut all| all.next().is_some())
}

/// kubelet's root directory may be a disk that holds other things, and storage drivers keep
/// volumes in it. So only what is known to be kubelet's is unmounted or deleted.
async fn clear_kubelets(directory: &Path) -> Result<()> {
    for name in removal::VOLUME_FOLDERS {
        mounts::unmount_below(&directory.join(name)).await?;
    }
    let pods = directory.join("pods");
    remove_tree::clear(&pods, removal::is_pod_uid)?;
    // `checkpoints` has those of containers, which somebody asked for.
    for name in ["plugins", "checkpoints"] {
        remove_tree::remove_if_empty(&directory.join(name));
    }
    remove_tree::clear(directory, removal::is_kubelets_state)?;
    let drivers = Path::new("/usr/libexec/kubernetes/kubelet-plugins/volume/exec");
    drivers.ancestors().take(4).for_each(remove_tree::remove_if_empty);
    // These stay at the usual place whatever the root directory.
    let usual = Path::new(paths::KUBELET_DIR);
    remove_tree::clear(usual, |name| matches!(name, "pki" | "device-plugins"))
}

/// A pod that kubelet had just asked for may still be starting, so one try is not always enough.
async fn stop_pods() -> Result<()> {
    let mut stopped = Ok(());
    for _ in 0..10 {
        if let Err(problem) = images::remove_pods().await {
            tracing::debug!("{}", problem.one_line());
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
    units::disable(KUBELET_UNIT)?;
    units::stop(KUBELET_UNIT).await?;
    tracing::info!("stopped kubelet");
    if ledger.entries.contains_key(&Id::file(model::adoption::TRACKER)) {
        adoption::stop_helper().await?;
    }
    if has_pods(ledger) {
        revive_runtime().await;
    }
    stop_pods().await?;
    tracing::info!("stopped the pods");

    clear_kubelets(&kubelet_directory(ledger)).await?;
    iptables::remove_kubernetes_rules().await?;
    tracing::info!("removed the pods' volumes, kubelet's state and kube-proxy's rules");

    if let Some(name) = &removal.node_name {
        enrolment::leave(name).await;
    }
    for unit in [OVERLAY_SOCKET_UNIT, OVERLAY_UNIT] {
        units::disable(unit)?;
        units::stop(unit).await?;
    }
    files::remove(Path::new(paths::OVERLAY_SOCKET))?;
    remove_tree::remove_if_empty(Path::new(&paths::unit_file("sockets.target.wants")));
    tunnel::remove_node().await?;
    [paths::OVERLAY_DIR, "/run/nodegraft-ipam"].into_iter().try_for_each(discard)
}

async fn remove_residue(ledger: &Ledger, removal: &Removal) -> Result<()> {
    identity::withdraw_credentials().await?;
    // On a machine that was never our node, they are another program's.
    if removal.force && ledger.goal == Some(Goal::Joined) {
        LEFTOVERS.into_iter().try_for_each(discard)?;
        remove_tree::remove_if_empty(Path::new("/etc/cni"));
    }
    if removal.brought_runtime && !removal.keep_runtime {
        if removal.force && ledger.runtime.as_ref().is_some_and(|runtime| runtime.root.is_none()) {
            remove_tree::clear(Path::new("/var/lib/containerd"), |name| {
                name.starts_with("io.containerd.") || name == "tmpmounts"
            })?;
        }
        ["bin", "lib", ""].iter().for_each(|name| {
            remove_tree::remove_if_empty(&Path::new("/opt/containerd").join(name))
        });
    }
    Ok(())
}

async fn remove_self(context: &HostContext) -> Result<bool> {
    let ledger = context.ledger.read(Ledger::clone);
    let mut last = removal::plan(&ledger, false);
    last.retain(|change| removal::is_last(&change.id));
    let has_systemd = Path::new("/run/systemd/system").is_dir();
    if has_systemd && !context.in_daemon {
        units::stop(AGENT_UNIT).await?;
    }
    remove_tree::clear(Path::new(paths::STATE_DIR), |name| {
        removal::is_own_state(name) && !name.starts_with("ledger")
    })?;
    // From here a boot no longer helps, so nothing slow comes between these.
    units::disable(AGENT_UNIT)?;
    for change in last.iter().filter(|change| change.id.kind == Kind::File) {
        let origin = ledger.entries.get(&change.id).map_or(&Origin::Same, |entry| &entry.origin);
        revert::effect(context, &change.id, origin).await?;
    }
    let kept_copies = remove_state();
    let reloaded = if has_systemd { units::reload().await } else { Ok(()) };
    // A service that lived on would join again from a configuration that is the owner's.
    if context.in_daemon {
        units::stop_later(AGENT_UNIT).await;
    }
    let kept_copies = reloaded.and(kept_copies)?;
    tracing::info!("removed nodegraft's service and state");
    Ok(kept_copies)
}

/// A link or a mount in the directory's place is its owner's work, and may lead to anything.
fn discard(directory: &str) -> Result<()> {
    let path = Path::new(directory);
    if path.is_symlink() || !remove_tree::remove(path)? {
        tracing::warn!("leaving {directory}, which is a link or holds a mount");
    }
    Ok(())
}

fn remove_state() -> Result<bool> {
    let kept_copies = backups::tidy()?;
    remove_tree::clear(Path::new(paths::STATE_DIR), removal::is_own_state)?;
    // The locks stay, for whoever is waiting on them.
    remove_tree::clear(Path::new(paths::RUN_DIR), |name| !name.ends_with(".lock"))?;
    Ok(kept_copies)
}
