//! Carries out one change. Each writes its intent to the ledger first.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use artifacts::files;
use artifacts::files::Explain;
use artifacts::registry::RegistryCredentials;
use host::images;
use host::units::{self, Unit};
use host::{firewall, host_services, iptables, kernel, tunnel};
use model::ledger::{Entry, Origin};
use model::partition::EcrRegistry;
use model::plan::{Action, Change};
use model::resource::{Id, Kind, Observed, Package, Resource, Spec};
use model::{Result, fstab, paths};
use overlay::enrolment::Enrolment;

use super::context::HostContext;
use super::{file, nouveau, observe, package_set, packaged, signing_key};
use crate::state::StateDir;
use artifacts::bundle;

/// Says whether it was still needed, since an earlier change may have seen to it.
pub async fn resource(context: &HostContext, change: &Change, resource: &Resource) -> Result<bool> {
    let entry = Entry {
        restarts: change.restarts.clone(),
        ..Entry::new(resource.component, Origin::Absent)
    };
    let claim = async |origin| {
        let entry = Entry { origin, ..entry.clone() };
        context.ledger.update(|ledger| ledger.claim(change.id.clone(), entry)).await
    };
    let earlier_value = async || {
        Result::<_>::Ok(match observe::one(context, &resource.spec).await? {
            Some(Observed::Value(value)) => Origin::Value { value },
            Some(Observed::Outstanding(items)) => Origin::Value { value: items.join("\n") },
            _ => Origin::Absent,
        })
    };
    // Only `init` takes a removed node back in, and it clears the note first.
    if matches!(change.id.kind, Kind::Unit | Kind::Autostart)
        && change.id.name == paths::KUBELET_UNIT
        && let Some(removed) = StateDir::system().retirement()
    {
        return Err(removed);
    }
    match &resource.spec {
        Spec::File { path, text, .. } if path == paths::CLUSTER_CA => {
            // kubelet would serve a retired authority's certificate until it expires. Without the
            // link, its restart asks for a new one.
            let serving = Path::new(paths::SERVING_CERTIFICATE);
            if serving.is_symlink()
                && host::certificates::is_from_another_ca(serving, text.expose())
            {
                files::remove(serving)?;
            }
            file::write(context, resource, entry.clone()).await?
        }
        Spec::File { path, text, .. } if path == paths::OVERLAY_ENROLMENT => {
            if let Ok(Enrolment { member, .. }) = serde_json::from_str(text.expose()) {
                tunnel::recreate_pods_outside(member.pod_range).await?;
            }
            file::write(context, resource, entry.clone()).await?;
            host_services::reload(path).await?
        }
        Spec::File { .. }
        | Spec::Link { .. }
        | Spec::Agent { .. }
        | Spec::Program { .. }
        | Spec::Archive { .. } => {
            file::write(context, resource, entry.clone()).await?;
            host_services::reload(&change.id.name).await?
        }
        Spec::Key { path, url } => {
            let key = Resource::file(path, signing_key::cached(context, url).await?);
            let entry = Entry { source: Some(url.clone()), ..entry.clone() };
            file::write(context, &Resource { spec: key.spec, ..resource.clone() }, entry).await?
        }
        Spec::PackageSet(suite) => package_set::install(context, suite, resource.component).await?,
        Spec::NouveauBlacklisted => {
            nouveau::blacklist(context, &change.id, resource.component).await?
        }
        Spec::Directory { path, mode } => files::set_mode(Path::new(path), *mode)?,
        Spec::Packages(packages) => {
            let new_sources = change.after.iter().any(|id| id.name.contains("nodegraft-docker"));
            install(context, packages, &entry, new_sources).await?
        }
        Spec::PackagedProgram(_) => {
            return packaged::mend(context, &change.id, resource.component).await;
        }
        Spec::Account(name) => {
            claim(Origin::Absent).await?;
            host::accounts::create(name).await?
        }
        Spec::Module(name) => {
            claim(Origin::Absent).await?;
            kernel::load_module(name).await?
        }
        Spec::Sysctl { key, value } => {
            claim(earlier_value().await?).await?;
            kernel::set_sysctl(key, value)?
        }
        Spec::SwapOff => {
            claim(earlier_value().await?).await?;
            kernel::swap_off().await?
        }
        Spec::SwapLinesOff { path } => {
            let path = &Path::new(path).canonicalize().or_explain("read", Path::new(path))?;
            claim(file::back_up(context, path, observe::path(path).await?).await?).await?;
            file::edit(path, fstab::disable_swap)?
        }
        Spec::OpenPort { firewall, ports } => {
            let value = firewall::displaced(*firewall, ports).await?.join("\n");
            claim(if value.is_empty() { Origin::Absent } else { Origin::Value { value } }).await?;
            firewall::open(*firewall, ports).await?
        }
        Spec::Trusted(member) => {
            let half = firewall::Trusted::look_up().await.scope_with(member);
            claim(half.map_or(Origin::Absent, |half| Origin::Value { value: half.into() })).await?;
            firewall::trust(member).await?
        }
        Spec::Forwarding => match iptables::forward_policy().await {
            Some(policy) if policy == "ACCEPT" => return Ok(false),
            policy => {
                claim(policy.map_or(Origin::Absent, |value| Origin::Value { value })).await?;
                iptables::set_forward_policy("ACCEPT").await?
            }
        },
        Spec::Tunnel(wanted) => {
            claim(Origin::Absent).await?;
            // The overlay's unit does the same as it starts.
            let starting = Unit::look_up(paths::OVERLAY_UNIT).await?.has_job();
            if starting || tunnel::lacks(wanted).await?.is_empty() {
                return Ok(false);
            }
            tunnel::recreate_pods_outside(wanted.pod_range).await?;
            tunnel::prepare_node(wanted).await?
        }
        Spec::Image(name) => {
            images::wait_until_serving().await?;
            if images::has(name).await {
                return Ok(false);
            }
            claim(Origin::Absent).await?;
            load_image(context, name).await?
        }
        // A package may have enabled its unit in this pass.
        Spec::Autostart(unit) if Unit::look_up(unit).await?.starts_at_boot() => return Ok(false),
        Spec::Autostart(unit) => {
            claim(Origin::Absent).await?;
            units::enable(unit).await?
        }
        Spec::Running { unit, file } if context.in_daemon && unit == paths::AGENT_UNIT => {
            // The restart stays owed until the service has finished what it is doing.
            return units::load(unit, file.as_deref()).await.map(|()| false);
        }
        Spec::Running { unit, file } => {
            // The plan foresees a restart when a file may change. Only one that did owes it.
            let owed = context.ledger.read(|ledger| ledger.restarts_owed.contains(unit));
            let ailing = change.action == Action::Restart && !change.follows;
            let running = Unit::look_up(unit).await?.is_running();
            if running && !owed && !ailing {
                return Ok(false);
            }
            claim(if running { Origin::Value { value: "running".into() } } else { Origin::Absent })
                .await?;
            restart(context, unit, file.as_deref(), ailing).await?
        }
        // A pass makes all of these at once, with `labels::apply`.
        Spec::Label { .. } => return Ok(false),
    }
    Ok(true)
}

async fn install(
    context: &HostContext,
    packages: &[Package],
    entry: &Entry,
    new_sources: bool,
) -> Result<()> {
    let names = context.packages.missing(packages).await;
    let ids = names.iter().map(|name| Id::new(Kind::Package, name));
    if context.ledger.read(|ledger| ids.clone().any(|id| ledger.entries.contains_key(&id))) {
        context.packages.finish_interrupted().await?;
    }
    let mut entry = entry.clone();
    // containerd's package adopts this file, and would take it along when it is purged.
    if Path::new(paths::CONTAINERD_CONFIG).is_file() {
        entry.origin = Origin::Value { value: paths::CONTAINERD_CONFIG.into() };
    }
    context.ledger.update(|ledger| ids.for_each(|id| ledger.claim(id, entry.clone()))).await?;
    let bundled = install_bundled(context, &names).await;
    let rest = context.packages.missing(packages).await;
    if rest.is_empty() {
        return Ok(());
    }
    // The machine may have been patched since the bundle was made, and may reach a repository now.
    context.packages.install(&rest, new_sources).await.or_else(|problem| bundled.and(Err(problem)))
}

async fn restart(
    context: &HostContext,
    unit: &str,
    file: Option<&str>,
    ailing: bool,
) -> Result<()> {
    if ailing {
        units::kill(unit).await;
    }
    units::restart(unit, file).await?;
    if unit == paths::CONTAINERD_UNIT {
        images::wait_until_serving().await?;
    }
    context.ledger.update(|ledger| ledger.restarts_owed.retain(|owed| owed != unit)).await
}

async fn registry_credentials(
    context: &HostContext,
    registry: &EcrRegistry,
) -> Result<RegistryCredentials> {
    Ok(context.access()?.identity.registry_credentials(&registry.region).await?.0)
}

/// The archive of an image in ECR, from the cache or else from the registry.
pub async fn image_archive(
    context: &HostContext,
    name: &str,
    registry: &EcrRegistry,
) -> Result<PathBuf> {
    let obtain = async || match context.cache.find_named(name) {
        Some(archive) => Ok(archive),
        None => {
            let login = registry_credentials(context, registry).await?;
            artifacts::registry::fetch(
                &context.http,
                &context.cache,
                name,
                context.arch,
                Some(&login),
            )
            .await
        }
    };
    context.pause_archive.get_or_init(obtain).await.clone()
}

async fn load_image(context: &HostContext, name: &str) -> Result<()> {
    let Some(registry) = EcrRegistry::of_image(name) else {
        let mut archive = context.cache.find_named(name);
        // With a copy in the cache, repair needs no network. Any other registry may want a login.
        if archive.is_none() && name == model::release::UPSTREAM_PAUSE {
            archive =
                artifacts::registry::fetch(&context.http, &context.cache, name, context.arch, None)
                    .await
                    .ok();
        }
        return match archive {
            Some(archive) => images::import(name, &archive).await,
            None => images::pull(name, None).await,
        };
    };
    let direct =
        async { images::import(name, &image_archive(context, name, &registry).await?).await };
    let Err(problem) = direct.await else { return Ok(()) };
    // containerd may know a mirror.
    tracing::debug!("leaving the pull to containerd: {}", problem.one_line());
    let login = registry_credentials(context, &registry).await.ok();
    let pulled = images::pull(name, login.as_ref()).await;
    pulled.map_err(|_| problem.during(format!("cannot get the pause image {name}")))
}

/// Installs those of the packages that the last bundle has brought.
async fn install_bundled(context: &HostContext, names: &[String]) -> Result<()> {
    let Some(index) = bundle::last_index(&context.cache) else { return Ok(()) };
    let (os, cache) = (host::detect::platform()?.0, &context.cache);
    let files_of = |name: &str| {
        index.files_of(name, &os).filter(|files| files.values().all(|one| cache.holds(one)))
    };
    let (names, files): (Vec<_>, Vec<_>) =
        names.iter().filter_map(|name| Some((name.clone(), files_of(name)?))).unzip();
    if names.is_empty() {
        return Ok(());
    }
    // The package managers go by a file's name.
    let folder = tempfile::tempdir().or_explain("write in", &std::env::temp_dir())?;
    let mut links = Vec::new();
    for (name, digest) in files.into_iter().flatten().collect::<BTreeSet<_>>() {
        let link = folder.path().join(name);
        std::os::unix::fs::symlink(cache.path(digest), &link).or_explain("write", &link)?;
        links.push(link);
    }
    context.packages.install_from(&names, &links).await
}
