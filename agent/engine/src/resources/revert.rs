//! Takes back one entry of the ledger. Each step may be repeated, and the entry goes only after it.

use std::path::Path;

use host::units::{self, Unit};
use host::{accounts, firewall, images, iptables, kernel, mounts, remove_tree, tunnel};
use model::facts::BRIDGE_FILTER;
use model::ledger::Origin;
use model::resource::{Id, Kind};
use model::{Result, fstab, paths};

use super::context::HostContext;
use super::{file, observe, package_set};
use crate::state::backups;

pub async fn entry(context: &HostContext, id: &Id) -> Result<()> {
    let Some(entry) = context.ledger.read(|ledger| ledger.entries.get(id).cloned()) else {
        return Ok(());
    };
    context.ledger.update(|ledger| ledger.restarts_owed.extend(entry.restarts.clone())).await?;
    effect(context, id, &entry.origin).await?;
    context.ledger.update(|ledger| drop(ledger.entries.remove(id))).await
}

pub async fn effect(context: &HostContext, id: &Id, origin: &Origin) -> Result<()> {
    let (name, path) = (id.name.as_str(), Path::new(&id.name));
    let earlier = match origin {
        Origin::Value { value } => Some(value.as_str()),
        _ => None,
    };
    // The next boot sets these right anyway.
    let passing = |result: Result<()>| {
        result.unwrap_or_else(|problem| tracing::warn!("{}", problem.one_line()))
    };
    match (id.kind, earlier) {
        (Kind::File | Kind::Directory, _) if is_under_a_mount(context, path)? => {
            tracing::warn!("leaving {name}, which is behind a mount");
        }
        (Kind::File, _) if name == paths::AGENT && host::detect::is_packaged() => {}
        (Kind::File, _) => {
            file::restore(context, path, origin).await?;
            // fapolicyd must go on allowing the programs that are still at work, this one among them.
            if name != paths::FAPOLICYD_RULES {
                passing(host::host_services::reload(name).await)
            }
        }
        (Kind::Directory, _) => remove_tree::clear(path, |name| name.ends_with(".nodegraft-new"))?,
        (Kind::SwapLines, _) => {
            file::edit(path, fstab::restore_swap)?;
            if let (Origin::File { digest, .. }, Ok(path)) = (origin, path.canonicalize()) {
                backups::returned(&path, digest)?;
            }
        }
        (Kind::Package, None) => remove_package(context, name).await?,
        (Kind::Package, Some(settings)) => {
            let settings = Path::new(settings);
            let theirs = file::back_up(context, settings, observe::path(settings).await?).await?;
            remove_package(context, name).await?;
            file::restore(context, settings, &theirs).await?
        }
        (Kind::PackageSet, _) => package_set::remove(context, name).await?,
        (Kind::ModuleBlacklist, _) => passing(kernel::rebuild_initramfs().await),
        (Kind::Module, _) if name == BRIDGE_FILTER => {
            passing(kernel::stop_filtering_bridges().await)
        }
        (Kind::Account, _) => accounts::remove(name).await?,
        (Kind::Sysctl, Some(value)) => {
            if !kernel::sysctl(name).is_some_and(|now| kernel::is_relied_on(name, &now)) {
                passing(kernel::set_sysctl(name, value));
            }
        }
        (Kind::Swap, Some(areas)) => {
            for area in areas.lines() {
                passing(kernel::swap_on(area).await);
            }
        }
        (Kind::FirewallPort, _) => firewall::close(name, earlier.unwrap_or_default()).await?,
        (Kind::FirewallTrust, _) => firewall::distrust(name, earlier).await?,
        (Kind::FirewallPolicy, Some(policy)) => passing(iptables::set_forward_policy(policy).await),
        (Kind::Tunnel, _) => tunnel::remove_node().await?,
        (Kind::Image, _) => images::forget(name).await,
        (Kind::Autostart, _) => units::disable(name)?,
        (Kind::Unit, Some(_)) if name == paths::CONTAINERD_UNIT => {
            units::reload().await?;
            match Unit::look_up(name).await?.exists() {
                true => passing(units::restart(name, None).await),
                false => units::stop(name).await?,
            }
        }
        (Kind::Unit, _) if name == paths::GPU_UNIT => {
            units::stop(name).await?;
            artifacts::files::remove(Path::new(model::nvidia::inventory::CDI_FILE))?
        }
        (Kind::Unit, _) => units::stop(name).await?,
        (
            Kind::Archive | Kind::Label | Kind::Packages | Kind::PackagedProgram | Kind::Module,
            _,
        )
        | (Kind::Sysctl | Kind::Swap | Kind::FirewallPolicy, None) => {}
    }
    Ok(())
}

async fn remove_package(context: &HostContext, name: &str) -> Result<()> {
    if !context.packages.remove(name).await? {
        tracing::warn!("leaving the package {name}, which another one needs");
    }
    Ok(())
}

/// Whether something has been mounted on the path, or on a directory that we made above it. What
/// shows there now is not what we wrote.
fn is_under_a_mount(context: &HostContext, path: &Path) -> Result<bool> {
    let made = |point: &Path| {
        let id = Id::new(Kind::Directory, point.to_string_lossy());
        context.ledger.read(|ledger| ledger.entries.contains_key(&id))
    };
    Ok(mounts::points()?
        .iter()
        .any(|point| point == path || (path.starts_with(point) && made(point))))
}
