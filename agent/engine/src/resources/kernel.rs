//! Kernel modules, modules that are kept from the hardware, and sysctls.

use host::kernel;
use model::Result;
use model::ledger::{Applied, Entry, Prior};
use model::resource::{Id, Observed, Resource};

use super::context::HostContext;
use crate::services::cleanup::warn_on_failure;

pub fn observe_module(name: &str) -> Observed {
    Observed::present_if(kernel::has_module(name))
}

pub async fn apply_module(context: &HostContext, resource: &Resource, name: &str) -> Result<()> {
    context.claim(resource, Prior::Absent).await?;
    kernel::load_module(name).await
}

/// A module that is in use cannot be unloaded, so that is tried once in each boot.
pub fn observe_blacklist(context: &HostContext, id: &Id) -> Observed {
    let applied = context.entry(id).and_then(|entry| entry.applied);
    Observed::present_if(applied == Some(this_boot()))
}

pub async fn apply_blacklist(
    context: &HostContext,
    resource: &Resource,
    modules: &[&str],
) -> Result<()> {
    context.claim(resource, Prior::Absent).await?;
    kernel::rebuild_initramfs().await?;
    kernel::unload_modules(modules).await;
    let entry =
        Entry { applied: Some(this_boot()), ..Entry::for_resource(resource, Prior::Absent) };
    context.ledger.update(|ledger| ledger.claim(resource.id(), entry)).await
}

/// The file with the blacklist is gone by now.
pub async fn revert_blacklist() {
    warn_on_failure(kernel::rebuild_initramfs().await);
}

fn this_boot() -> Applied {
    Applied::Boot { id: kernel::boot_id() }
}

pub fn observe_sysctl(key: &str) -> Observed {
    kernel::sysctl(key).map_or(Observed::Absent, Observed::Value)
}

pub async fn apply_sysctl(
    context: &HostContext,
    resource: &Resource,
    key: &str,
    value: &str,
) -> Result<()> {
    let prior = kernel::sysctl(key).map_or(Prior::Absent, |value| Prior::Sysctl { value });
    context.claim(resource, prior).await?;
    kernel::set_sysctl(key, value)
}

/// A value that other software has come to rely on stays.
pub fn revert_sysctl(key: &str, prior: &Prior) {
    if let Prior::Sysctl { value } = prior
        && !kernel::sysctl(key).is_some_and(|now| kernel::is_relied_on(key, &now))
    {
        warn_on_failure(kernel::set_sysctl(key, value));
    }
}
