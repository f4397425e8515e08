//! The [`Backend`] of a real machine: the one place that leads from a resource to the file of its kind.

use model::components::{self, Desired, Inputs};
use model::ledger::Entry;
use model::plan::Change;
use model::resource::{Id, Kind, Observed, Resource, Spec};
use model::{Result, removal};

use super::backend::{Backend, Observations, Refusals};
use super::context::HostContext;
use super::{
    account, archive, chains, directory, file, firewall, image, kernel, label, package,
    package_set, packaged_binary, reload, swap, tunnel, unit,
};
use crate::services::{cleanup, hook, sessions};
use crate::state::{LedgerStore, NodeSnapshot};

impl Backend for HostContext {
    fn ledger(&self) -> &LedgerStore {
        &self.ledger
    }

    fn node_snapshot(&self) -> Option<&NodeSnapshot> {
        self.access.as_ref().map(|access| &access.snapshot)
    }

    async fn observe(&self, desired: &Desired) -> Result<Observations> {
        let listings =
            Listings { units: unit::Listing::of(desired), firewall: firewall::Listing::default() };
        let each = desired.resources.iter();
        let each = each.map(|resource| (resource.id(), observe(self, &listings, resource)));
        let mut observations = Observations::gather(each).await;
        observations.unknown = label::unknown(self, desired);
        Ok(observations)
    }

    async fn preflight(&self, desired: &Desired, changes: &[Change]) -> Refusals {
        let mut refusals = label::preflight(self, desired, changes).await;
        for change in changes {
            if let Err(problem) = preflight(self, change).await {
                refusals.insert(change.id.clone(), problem);
            }
        }
        refusals
    }

    async fn wait_until_free(&self, changes: &[Change]) -> Result<()> {
        if changes.iter().any(|change| change.id.kind == Kind::Packages) {
            package::wait_for_manager(self).await?;
        }
        Ok(())
    }

    async fn prefetch(&self, changes: &[Change]) {
        for resource in changes.iter().filter_map(|change| change.resource.as_ref()) {
            if let Spec::Image { name, has_registry_entry: false, .. } = &resource.spec {
                image::prefetch(self, name).await;
            }
        }
    }

    async fn apply(&self, change: &Change, resource: &Resource) -> Result<bool> {
        hook::before_change(resource).await?;
        apply(self, change, resource).await
    }

    async fn revert(&self, change: &Change) -> Result<()> {
        revert_entry(self, &change.id).await
    }

    async fn apply_batch(&self, changes: &[&Change]) -> Result<()> {
        label::apply_and_revert(self, changes).await
    }

    async fn finish(&self) -> Result<()> {
        reload::run_owed(self).await
    }

    async fn verify(&self, resource: &Resource) -> Result<()> {
        unit::verify(resource).await
    }

    fn check_settings(&self, inputs: &Inputs) -> Result<()> {
        inputs.class_fields().check_honoured(inputs.node_network())?;
        sessions::check_none_is_locked_out(inputs)
    }

    async fn check_pods_survive(&self, inputs: &Inputs) -> Result<()> {
        label::check_pods_survive(self, inputs).await
    }

    async fn validate(&self, inputs: &Inputs) -> Result<()> {
        for resource in components::desire(inputs)?.resources {
            file::validate(&resource, &inputs.facts).await?;
        }
        Ok(())
    }

    fn persist(&self) -> Result<()> {
        host::digest_cache::save();
        host::proxy::back_up_ca(self.proxy())
    }
}

/// What is asked of the machine once, for all the resources of a kind.
struct Listings {
    units: unit::Listing,
    firewall: firewall::Listing,
}

async fn observe(
    context: &HostContext,
    listings: &Listings,
    resource: &Resource,
) -> Result<Observed> {
    let id = resource.id();
    match &resource.spec {
        Spec::File { .. }
        | Spec::Link { .. }
        | Spec::Agent { .. }
        | Spec::Key { .. }
        | Spec::Binary { .. } => file::observe(&id).await,
        Spec::Directory { path, .. } => directory::observe(path).await,
        Spec::Archive { .. } => archive::observe(context, &id).await,
        Spec::Packages(packages) => Ok(package::observe(context, packages).await),
        Spec::PackagedBinary(_) => packaged_binary::observe(context, &id).await,
        Spec::PackageSet(set) => Ok(package_set::observe(context, &id, set).await),
        Spec::Account(name) => Ok(account::observe(name).await),
        Spec::Module(name) => Ok(kernel::observe_module(name)),
        Spec::ModuleBlacklist { .. } => Ok(kernel::observe_blacklist(context, &id)),
        Spec::Sysctl { key, .. } => Ok(kernel::observe_sysctl(key)),
        Spec::SwapOff => Ok(swap::observe_areas()),
        Spec::SwapLinesOff { path } => swap::observe_lines(path).await,
        Spec::OpenPort { firewall, ports } => {
            listings.firewall.observe(context, &id, *firewall, *ports).await
        }
        Spec::Chains(wanted) => Ok(chains::observe(wanted).await),
        Spec::Tunnel(wanted) => tunnel::observe(wanted).await,
        Spec::Image { name, .. } => Ok(image::observe(name).await),
        Spec::Autostart(name) => listings.units.observe_autostart(name).await,
        Spec::Running { unit, .. } => {
            listings.units.observe(context, unit, resource.probe.as_ref()).await
        }
        Spec::Label { key, .. } => label::observe(context, key),
    }
}

/// Labels are checked together.
async fn preflight(context: &HostContext, change: &Change) -> Result<()> {
    match change.id.kind {
        Kind::Swap => swap::preflight(change),
        Kind::Package | Kind::Packages | Kind::PackagedBinary | Kind::PackageSet => {
            package::preflight(context).await
        }
        _ => Ok(()),
    }
}

async fn apply(context: &HostContext, change: &Change, resource: &Resource) -> Result<bool> {
    match &resource.spec {
        Spec::File { text, mode, .. } => file::apply_text(context, resource, text, *mode).await?,
        Spec::Link { target, .. } => file::apply_link(context, resource, target).await?,
        Spec::Agent { digest, source, .. } => {
            file::apply_copy(context, resource, digest, source.as_deref()).await?;
        }
        Spec::Key { url, .. } => file::apply_key(context, resource, url).await?,
        Spec::Binary { download, .. } => file::apply_download(context, resource, download).await?,
        Spec::Directory { path, mode } => directory::apply(path, *mode)?,
        Spec::Archive { directory, download, folder, skip } => {
            archive::apply(context, resource, download, folder, skip, directory).await?;
        }
        Spec::Packages(packages) => package::apply(context, change, resource, packages).await?,
        Spec::PackagedBinary(_) => return packaged_binary::apply(context, resource).await,
        Spec::PackageSet(set) => package_set::apply(context, resource, set).await?,
        Spec::Account(name) => account::apply(context, resource, name).await?,
        Spec::Module(name) => kernel::apply_module(context, resource, name).await?,
        Spec::ModuleBlacklist { modules, .. } => {
            kernel::apply_blacklist(context, resource, modules).await?;
        }
        Spec::Sysctl { key, value } => kernel::apply_sysctl(context, resource, key, value).await?,
        Spec::SwapOff => swap::apply_areas(context, resource).await?,
        Spec::SwapLinesOff { path } => swap::apply_lines(context, resource, path).await?,
        Spec::OpenPort { firewall, ports } => {
            firewall::apply(context, resource, *firewall, *ports).await?;
        }
        Spec::Chains(wanted) => chains::apply(context, resource, wanted).await?,
        Spec::Tunnel(wanted) => return tunnel::apply(context, resource, wanted).await,
        Spec::Image { name, is_public, has_registry_entry } => {
            return image::apply(context, resource, name, *is_public, *has_registry_entry).await;
        }
        Spec::Autostart(name) => return unit::apply_autostart(context, resource, name).await,
        Spec::Running { unit, file } => {
            return unit::apply(context, change, resource, unit, file.as_deref()).await;
        }
        Spec::Label { .. } => label::apply_and_revert(context, &[change]).await?,
    }
    Ok(true)
}

/// Each step may be repeated, and the entry goes only after them.
pub async fn revert_entry(context: &HostContext, id: &Id) -> Result<()> {
    let Some(entry) = context.entry(id) else { return Ok(()) };
    context.ledger.update(|ledger| ledger.restarts_owed.extend(entry.restarts.clone())).await?;
    let reverted = revert(context, id, &entry);
    if id.kind == Kind::File {
        reload::around_revert(context, &id.name, reverted).await?;
    } else {
        reverted.await?;
    }
    context.ledger.update(|ledger| drop(ledger.entries.remove(id))).await
}

/// Only the effect on the machine, with nothing written to the ledger.
pub async fn revert(context: &HostContext, id: &Id, entry: &Entry) -> Result<()> {
    let name = id.name.as_str();
    let prior = &entry.prior;
    match id.kind {
        Kind::File => file::revert(context, id, prior).await?,
        Kind::Directory => directory::revert(context, name)?,
        Kind::Package => package::revert(context, name, prior).await?,
        Kind::PackageSet => {
            let has_removed_some = package_set::revert(context, id, entry).await?;
            if !has_removed_some {
                return Ok(());
            }
        }
        Kind::Account => account::revert(name).await?,
        Kind::ModuleBlacklist => kernel::revert_blacklist().await,
        Kind::Sysctl => kernel::revert_sysctl(name, prior),
        Kind::Swap => swap::revert_areas(prior).await,
        Kind::SwapLines => swap::revert_lines(name, prior)?,
        Kind::FirewallRule => firewall::revert(name).await?,
        Kind::FirewallPort => firewall::revert_port(name, prior).await?,
        Kind::FirewallTrust => firewall::revert_trust(name, prior).await?,
        Kind::FirewallPolicy => chains::revert(id, prior).await?,
        Kind::Tunnel => tunnel::revert().await?,
        Kind::Image => image::revert(name).await,
        Kind::Autostart => unit::revert_autostart(name)?,
        Kind::Unit => unit::revert(id, prior).await?,
        // Their members have entries of their own.
        Kind::Archive | Kind::Packages => {}
        // A module stays loaded, a binary stays its package's, and labels are reverted together.
        Kind::Module | Kind::PackagedBinary | Kind::Label => {}
    }
    match removal::rule(id).and_then(|rule| rule.then) {
        Some(then) => cleanup::run(&then()).await,
        None => Ok(()),
    }
}
