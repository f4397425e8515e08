//! The [`Backend`] of a real machine.

use std::io::Write;
use std::path::Path;

use artifacts::files::Explain;
use host::{digest_cache, images, kernel, units};
use model::components::{self, Desired, Inputs};
use model::partition::EcrRegistry;
use model::plan::Change;
use model::resource::{Kind, Probe, Resource, Spec};
use model::{Result, paths};

use super::backend::{Backend, Observations, Refusals};
use super::context::HostContext;
use super::{apply, label, observe, probe, revert};
use crate::state::{LedgerStore, NodeSnapshot};

impl Backend for HostContext {
    fn ledger(&self) -> &LedgerStore {
        &self.ledger
    }

    fn node_snapshot(&self) -> Option<&NodeSnapshot> {
        self.access.as_ref().map(|access| &access.snapshot)
    }

    async fn observe(&self, desired: &Desired) -> Result<Observations> {
        let seen = observe::all(self, desired).await?;
        let mut observations = Observations { seen, ..Observations::default() };
        // kubelet gives a new Node its labels, and one that cannot be seen cannot be changed.
        let has_joined = self.ledger.read(|ledger| ledger.has_joined());
        if self.access.as_ref().is_some_and(|access| {
            access.snapshot.is_err() || (access.node().is_none() && has_joined)
        }) {
            let owned: Vec<_> = self.ledger.read(|ledger| ledger.entries.keys().cloned().collect());
            let all = owned.into_iter().chain(observations.seen.keys().cloned());
            observations.unknown = all.filter(|id| id.kind == Kind::Label).collect();
        }
        Ok(observations)
    }

    async fn preflight(&self, desired: &Desired, changes: &[Change]) -> Refusals {
        let mut refusals = Refusals::new();
        if let Some(change) = changes.iter().find(|change| change.id.kind == Kind::Swap)
            && change.resource.is_some()
            && let Err(problem) = kernel::check_swap_fits()
        {
            refusals.insert(change.id.clone(), problem);
        }
        if changes.iter().any(|change| change.id.kind == Kind::Label)
            && let Some(conflict) = label::conflict(self, desired).await
        {
            refusals.extend(conflict.labels.into_iter().map(|id| (id, conflict.problem.clone())));
        }
        refusals
    }

    async fn wait_until_free(&self, changes: &[Change]) -> Result<()> {
        if changes.iter().any(|change| change.id.kind == Kind::Packages) {
            self.packages.wait_until_free().await?;
        }
        Ok(())
    }

    async fn prefetch(&self, changes: &[Change]) {
        // The image is loaded after containerd starts, and can be fetched long before.
        for change in changes.iter().filter(|change| change.resource.is_some()) {
            if change.id.kind == Kind::Image
                && let Some(registry) = EcrRegistry::of_image(&change.id.name)
            {
                drop(apply::image_archive(self, &change.id.name, &registry).await);
            }
        }
    }

    async fn apply(&self, change: &Change, resource: &Resource) -> Result<bool> {
        owe_reload(self, change).await?;
        apply::resource(self, change, resource).await
    }

    async fn revert(&self, change: &Change) -> Result<()> {
        owe_reload(self, change).await?;
        revert::entry(self, &change.id).await
    }

    async fn apply_batch(&self, changes: &[&Change]) -> Result<()> {
        label::apply(self, changes).await
    }

    async fn finish(&self) -> Result<()> {
        if !self.ledger.read(|ledger| ledger.reload_owed) {
            return Ok(());
        }
        if Path::new("/run/systemd/system").is_dir() {
            units::reload().await?;
        }
        self.ledger.update(|ledger| ledger.reload_owed = false).await
    }

    async fn verify(&self, resource: &Resource) -> Result<()> {
        match &resource.probe {
            Some(Probe::Kubelet(kubelet)) => probe::kubelet_comes_up(kubelet).await,
            _ => Ok(()),
        }
    }

    async fn check_pods_survive(&self, inputs: &Inputs) -> Result<()> {
        label::check(self, inputs).await
    }

    async fn validate(&self, inputs: &Inputs) -> Result<()> {
        check_containerd(inputs).await
    }

    fn persist(&self) -> Result<()> {
        digest_cache::save();
        host::proxy::back_up_ca(self.proxy())
    }
}

/// A restart reloads systemd by itself. Masks and drop-ins that cause none must be noticed too.
async fn owe_reload(context: &HostContext, change: &Change) -> Result<()> {
    let of_systemd =
        change.id.kind == Kind::File && change.id.name.starts_with("/etc/systemd/system/");
    if of_systemd && change.restarts.is_none() {
        context.ledger.update(|ledger| ledger.reload_owed = true).await?;
    }
    Ok(())
}

/// Has the installed containerd read the settings that these inputs lead to.
async fn check_containerd(inputs: &Inputs) -> Result<()> {
    for resource in components::desire(inputs)?.resources {
        if let Spec::File { path, text, .. } = resource.spec
            && path == paths::CONTAINERD_CONFIG
            && inputs.facts.containerd.is_some()
            && inputs.facts.containerd_config.as_deref() != Some(text.expose())
        {
            let run = Path::new("/run");
            let mut file = tempfile::NamedTempFile::new_in(run).or_explain("write in", run)?;
            file.write_all(text.expose().as_bytes()).or_explain("write in", run)?;
            images::check_configuration(file.path()).await?;
        }
    }
    Ok(())
}
