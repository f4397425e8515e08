//! Carries out one change. Each writes its intent to the ledger first.

use std::path::{Path, PathBuf};

use host::files::Explain;
use host::images::{self, Login};
use host::units::{self, Unit};
use host::{files, firewall, kernel};
use model::ledger::{Entry, Origin};
use model::partition::EcrRegistry;
use model::plan::Change;
use model::resource::{Id, Kind, Observed, Package, Resource, Spec};
use model::{Result, fstab, paths};

use crate::machine::Machine;
use crate::{observe, place};

pub async fn change(machine: &Machine, change: &Change) -> Result<()> {
    match &change.resource {
        Some(resource) => bring_about(machine, change, resource).await?,
        None => remove(machine, &change.id).await?,
    }
    // A restart reloads systemd by itself. Masks and drop-ins that cause none must be noticed too.
    if change.id.name.starts_with("/etc/systemd/system/") && change.restarts.is_none() {
        units::reload().await?;
    }
    tracing::info!("{change}");
    Ok(())
}

async fn bring_about(machine: &Machine, change: &Change, resource: &Resource) -> Result<()> {
    let entry =
        Entry { restarts: change.restarts.clone(), ..Entry::new(resource.recipe, Origin::Absent) };
    let claim = async |origin| {
        let entry = Entry { origin, ..entry.clone() };
        machine.book.update(|ledger| ledger.claim(change.id.clone(), entry)).await
    };
    let earlier_value = async || {
        Result::<_>::Ok(match observe::one(machine, &resource.spec).await? {
            Observed::Value(value) => Origin::Value { value },
            Observed::Outstanding(items) => Origin::Value { value: items.join("\n") },
            _ => Origin::Absent,
        })
    };
    match &resource.spec {
        Spec::File { .. }
        | Spec::Link { .. }
        | Spec::Agent { .. }
        | Spec::Program { .. }
        | Spec::Archive { .. } => place::put(machine, resource, entry.clone()).await,
        // Only a repository's files ever come before the packages.
        Spec::Packages(packages) => {
            install(machine, packages, &entry, !change.after.is_empty()).await
        }
        Spec::Account(name) => {
            claim(Origin::Absent).await?;
            host::accounts::create(name).await
        }
        Spec::Module(name) => kernel::load_module(name).await,
        Spec::Sysctl { key, value } => {
            claim(earlier_value().await?).await?;
            kernel::set_sysctl(key, value)
        }
        Spec::SwapOff => {
            claim(earlier_value().await?).await?;
            kernel::swap_off().await
        }
        Spec::SwapLinesOff { path } => {
            let path = &Path::new(path).canonicalize().or_explain("read", Path::new(path))?;
            claim(place::preserve(machine, path, observe::path(path).await?).await?).await?;
            edit(path, fstab::disable_swap)
        }
        Spec::OpenPort { firewall, ports } => {
            claim(Origin::Absent).await?;
            firewall::open(*firewall, ports).await
        }
        Spec::Image(name) if images::has(name).await => Ok(()),
        Spec::Image(name) => {
            claim(Origin::Absent).await?;
            load_image(machine, name).await
        }
        // A package may have enabled its unit in this pass.
        Spec::Autostart(unit) if Unit::look_up(unit).await?.starts_at_boot() => Ok(()),
        Spec::Autostart(unit) => {
            claim(Origin::Absent).await?;
            units::enable(unit).await
        }
        Spec::Running { unit, file } => run(machine, unit, file.as_deref()).await,
        Spec::Label { key, value } => {
            claim(earlier_value().await?).await?;
            machine.membership()?.api.label(key, Some(value)).await
        }
    }
}

async fn remove(machine: &Machine, id: &Id) -> Result<()> {
    let Some(entry) = machine.book.read(|ledger| ledger.entries.get(id).cloned()) else {
        return Ok(());
    };
    machine.book.update(|ledger| ledger.restarts_owed.extend(entry.restarts.clone())).await?;
    match (id.kind, &entry.origin) {
        (Kind::Label, Origin::Value { value }) => {
            machine.membership()?.api.label(&id.name, Some(value)).await?
        }
        (Kind::Label, _) => machine.membership()?.api.label(&id.name, None).await?,
        (Kind::SwapLines, _) => edit(Path::new(&id.name), fstab::restore_swap)?,
        (_, origin) => place::restore(machine, Path::new(&id.name), origin).await?,
    }
    machine.book.update(|ledger| drop(ledger.entries.remove(id))).await
}

/// Changes lines in a file that others own too, starting from what it says now.
fn edit(path: &Path, change: fn(&[u8]) -> Vec<u8>) -> Result<()> {
    files::read(path)?.map_or(Ok(()), |text| files::rewrite(path, &change(&text)))
}

async fn install(
    machine: &Machine,
    packages: &[Package],
    entry: &Entry,
    new_sources: bool,
) -> Result<()> {
    let names = machine.packages.missing(packages).await;
    let ids = names.iter().map(|name| Id::new(Kind::Package, name));
    machine.book.update(|ledger| ids.for_each(|id| ledger.claim(id, entry.clone()))).await?;
    machine.packages.install(&names, new_sources).await
}

/// The plan foresees a restart when a file may change. Only a file that did change owes one.
async fn run(machine: &Machine, unit: &str, file: Option<&str>) -> Result<()> {
    let owed = machine.book.read(|ledger| ledger.restarts_owed.contains(unit));
    if !owed && Unit::look_up(unit).await?.is_running() {
        return Ok(());
    }
    units::restart(unit, file).await?;
    if unit == paths::CONTAINERD_UNIT {
        images::wait_until_serving().await?;
    }
    machine.book.update(|ledger| ledger.restarts_owed.retain(|owed| owed != unit)).await
}

async fn registry_login(machine: &Machine, registry: &EcrRegistry) -> Result<Login> {
    Ok(machine.membership()?.identity.registry_login(&registry.region).await?.0)
}

/// The archive of an image in ECR, from the cache or else from the registry.
pub async fn image_archive(
    machine: &Machine,
    name: &str,
    registry: &EcrRegistry,
) -> Result<PathBuf> {
    let obtain = async || match machine.cache.find_named(name) {
        Some(archive) => Ok(archive),
        None => {
            let login = registry_login(machine, registry).await?;
            images::fetch(&machine.http, &machine.cache, name, machine.arch, &login).await
        }
    };
    machine.pause_archive.get_or_init(obtain).await.clone()
}

async fn load_image(machine: &Machine, name: &str) -> Result<()> {
    let Some(registry) = EcrRegistry::of_image(name) else { return images::pull(name, None).await };
    let direct =
        async { images::import(name, &image_archive(machine, name, &registry).await?).await };
    let Err(problem) = direct.await else { return Ok(()) };
    // containerd may know a mirror.
    tracing::debug!("leaving the pull to containerd: {}", problem.one_line());
    let login = registry_login(machine, &registry).await.ok();
    let pulled = images::pull(name, login.as_ref()).await;
    pulled.map_err(|_| problem.during(format!("cannot get the pause image {name}")))
}
