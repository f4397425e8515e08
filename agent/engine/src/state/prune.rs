//! Keeps the cache and the backups of overwritten files within their bounds. Whoever calls holds the
//! converge lock. A failure is only logged, since the node is none the worse for it.

use std::collections::BTreeSet;
use std::path::Path;

use artifacts::bundle;
use artifacts::cache::Cache;
use host::lock::Lock;
use model::health::Health;
use model::ledger::Ledger;
use model::retention::{self, UnusedDownload};
use model::{Digest, Result, paths};

use super::backups;
use super::ledger::LedgerStore;

/// With nothing to delete, this writes nothing.
pub fn after_reconcile(cache: &Cache, store: &LedgerStore, health: &Health) {
    let ledger = store.read(Ledger::clone);
    if health.problems.is_empty() && health.drift.is_empty() && ledger.operation.is_none() {
        log_failure(prune_cache(cache, &ledger));
        old_backups(store);
    }
}

pub fn old_backups(store: &LedgerStore) {
    log_failure(backups::prune(&store.read(retention::needed_originals)));
}

/// Nothing is left to try again after an upgrade that has succeeded. The caller holds the driver
/// lock too.
pub fn after_upgrade(ledger: &Ledger) {
    let cache = Cache::new(paths::CACHE);
    log_failure(delete(&cache, &cache.spares(&needed(&cache, ledger))));
}

/// Deletes the copy of a packaged binary whose package has been updated. This does not wait for
/// a healthy reconcile, which some nodes lack for months.
pub fn superseded(cache: &Cache, store: &LedgerStore, digest: &Digest) {
    let mut unused = cache.spares(&store.read(|ledger| needed(cache, ledger)));
    unused.retain(|download| download.path == cache.path(digest));
    log_failure(delete(cache, &unused));
}

fn prune_cache(cache: &Cache, ledger: &Ledger) -> Result<()> {
    let expired = || {
        let unused = cache.spares(&needed(cache, ledger));
        retention::expired_downloads(unused, ledger.failed_upgrade.is_some())
    };
    if expired().is_empty() {
        return Ok(());
    }
    // A command may be downloading under the driver lock alone, as `upgrade --agent` does.
    match Lock::if_free(Path::new(paths::DRIVER_LOCK), "nodegraft")? {
        Some(_driver) => delete(cache, &expired()),
        None => Ok(()),
    }
}

/// A bundle's files stay whether they are installed or not: the node may have no other source.
fn needed(cache: &Cache, ledger: &Ledger) -> BTreeSet<Digest> {
    let mut needed = retention::needed_downloads(ledger);
    needed.extend(bundle::last_index(cache).iter().flat_map(|index| index.digests().cloned()));
    needed
}

fn delete(cache: &Cache, unused: &[UnusedDownload]) -> Result<()> {
    if unused.is_empty() {
        return Ok(());
    }
    cache.delete(unused)?;
    let mebibytes = unused.iter().map(|download| download.bytes).sum::<u64>().div_ceil(1 << 20);
    tracing::info!("deleted {mebibytes} MiB from the cache, which the node no longer needs");
    Ok(())
}

fn log_failure(result: Result<()>) {
    if let Err(problem) = result {
        tracing::warn!("{}", problem.one_line());
    }
}
