//! Tells systemd and the host's own services of a file that has changed. The ledger owes the reload
//! from before the change until it has been made, so a kill between the two loses nothing.

use std::path::Path;

use artifacts::files;
use host::{host_services, units};
use model::Result;
use model::components::{self, Reader, ServiceReader};
use model::resource::{Observed, Resource};

use super::context::HostContext;
use super::placement;

pub async fn around_write(
    context: &HostContext,
    resource: &Resource,
    write: impl Future<Output = Result<()>>,
) -> Result<()> {
    let path = resource.id().name;
    match components::reader_of(&path) {
        // A restart reloads systemd by itself, and is owed in the same way.
        Some(Reader::Systemd) if resource.restarts.is_none() => owing(context, &path, write).await,
        Some(Reader::Service(service)) => {
            owing(context, &path, write).await?;
            // At once, since later changes may depend on it.
            reload_service(context, service).await
        }
        _ => write.await,
    }
}

pub async fn around_revert(
    context: &HostContext,
    path: &str,
    revert: impl Future<Output = Result<()>>,
) -> Result<()> {
    match components::reader_of(path) {
        // No restart follows where the unit is going too.
        Some(Reader::Systemd) => owing(context, path, revert).await,
        Some(Reader::Service(service)) if service.is_told_of_revert => {
            owing(context, path, revert).await?;
            reload_service(context, service).await
        }
        Some(Reader::Service(_)) => {
            settle(context, path).await?;
            revert.await
        }
        None => revert.await,
    }
}

/// systemd is reloaded once for all its files, because a reload can take devices away from running
/// containers.
pub async fn run_owed(context: &HostContext) -> Result<()> {
    let owed = context.ledger.read(|ledger| ledger.reloads_owed.clone());
    if owed.is_empty() {
        return Ok(());
    }
    let mut outcome = Ok(());
    let mut of_systemd = false;
    for path in &owed {
        match components::reader_of(path) {
            Some(Reader::Service(service)) => {
                outcome = outcome.and(reload_service(context, service).await);
            }
            Some(Reader::Systemd) => of_systemd = true,
            None => {}
        }
    }
    if of_systemd && units::is_booted() {
        units::reload().await?;
    }
    let settled =
        context.ledger.update(|ledger| ledger.reloads_owed.retain(|path| !owed.contains(path)));
    outcome.and(settled.await)
}

async fn owing(
    context: &HostContext,
    path: &str,
    change: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut is_new = false;
    context.ledger.update(|ledger| is_new = ledger.reloads_owed.insert(path.to_owned())).await?;
    let outcome = change.await;
    // A file that cannot be changed must not cause a reload in every reconcile.
    if outcome.is_err() && is_new {
        return outcome.and(settle(context, path).await);
    }
    outcome
}

async fn settle(context: &HostContext, path: &str) -> Result<()> {
    context.ledger.update(|ledger| ledger.reloads_owed.retain(|owed| owed != path)).await
}

/// Our file must not keep the service down, so one that it refuses is removed, and becomes drift
/// again. With the owner's file or none in place, the failure is not ours, and is only logged.
async fn reload_service(context: &HostContext, service: ServiceReader) -> Result<()> {
    let mut outcome = Ok(());
    if host_services::is_active(service.unit).await
        && let Err(problem) = host_services::reload(&service).await
    {
        let path = Path::new(service.path);
        if holds_our_write(context, path).await {
            if files::remove(path).is_ok() {
                drop(host_services::reload(&service).await);
            }
            outcome = Err(problem);
        } else {
            tracing::warn!("{}", problem.one_line());
        }
    }
    outcome.and(settle(context, service.path).await)
}

async fn holds_our_write(context: &HostContext, path: &Path) -> bool {
    match placement::observe(path).await {
        Ok(Observed::File { digest, .. }) => placement::is_our_write(context, path, &digest),
        _ => false,
    }
}
