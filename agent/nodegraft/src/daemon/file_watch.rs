//! Asks for a reconcile when a file or a unit that the last one has named changes.

use std::sync::Arc;

use host::watch::Watcher;

use super::shared::Shared;

pub async fn follow(shared: &Arc<Shared>) {
    let listener = shared.clone();
    let watcher = match Watcher::new(move || listener.request_reconcile()) {
        Ok(watcher) => watcher,
        // The periodic reconciles still find every change.
        Err(problem) => return tracing::warn!("{}", problem.one_line()),
    };
    let mut reconciles = shared.last_reconcile.subscribe();
    reconciles.mark_changed();
    while reconciles.changed().await.is_ok() {
        // The supervisor must never wait for this borrow, so it ends before any path is looked up.
        let watched = reconciles.borrow_and_update().as_ref().map(|last| last.watched.clone());
        watcher.follow(&watched.unwrap_or_default());
    }
}
