//! The file with the Services last known.

use std::path::{Path, PathBuf};
use std::time::Duration;

use artifacts::{files, store};
use model::paths;
use serde::Serialize;
use service_proxy::saving::{Fingerprint, Schedule};
use service_proxy::site::{self, Distance};
use tokio::time::{Instant, sleep, timeout};

use super::shared::{Known, Shared};

const FORMAT: u32 = 1;
/// The changes of this long are judged together.
const BATCH_TIME: Duration = Duration::from_secs(1);
/// A save that had to wait, or that has failed, is considered again this often.
const RECONSIDER: Duration = Duration::from_secs(30);
const UNTIL_KUBE_PROXY_IS_SEEN: Duration = Duration::from_secs(2);
const KUBE_PROXY_POLL: Duration = Duration::from_secs(600);

#[derive(Serialize)]
struct Versioned<'a> {
    format: u32,
    #[serde(flatten)]
    known: &'a Known,
}

fn path() -> PathBuf {
    Path::new(paths::AUTONOMY_DIR).join("services.json")
}

/// A file that cannot be used is filled again by a hub.
pub fn load() -> Known {
    let loaded = store::load(&path(), FORMAT);
    let usable =
        loaded.inspect_err(|problem| tracing::warn!("{}: {}", problem.what, problem.cause));
    usable.ok().flatten().unwrap_or_default()
}

fn fingerprint(shared: &Shared<'_>) -> Fingerprint {
    let known = shared.known.borrow();
    let Some(catalog) = &known.catalog else { return Fingerprint::default() };
    let peers = shared.peers();
    let mut blocks = shared.node.blocks();
    for (distance, peer) in site::nearest(catalog, &shared.node.enrolment.member.name, &peers) {
        if distance != Distance::Elsewhere {
            blocks.extend(peer.blocks());
        }
    }
    Fingerprint::of(catalog, &blocks, &known.node_port_networks)
}

pub async fn keep(shared: &Shared<'_>) -> ! {
    tokio::select! {
        never = save_when_due(shared) => never,
        never = follow_kube_proxy(shared) => never,
    }
}

async fn follow_kube_proxy(shared: &Shared<'_>) -> ! {
    let began = Instant::now();
    loop {
        let is_seen = shared.observe_kube_proxy().await;
        let is_expected = !is_seen && began.elapsed() < KUBE_PROXY_POLL;
        sleep(if is_expected { UNTIL_KUBE_PROXY_IS_SEEN } else { KUBE_PROXY_POLL }).await;
    }
}

async fn save_when_due(shared: &Shared<'_>) -> ! {
    let (mut changes, mut link) = (shared.known.subscribe(), shared.link.clone());
    let began = Instant::now();
    let mut schedule = Schedule::new(fingerprint(shared));
    loop {
        tokio::select! {
            _ = timeout(RECONSIDER, changes.changed()) => sleep(BATCH_TIME).await,
            Ok(()) = link.changed() => {}
        }
        changes.mark_unchanged();
        let (current, is_offline) = (fingerprint(shared), link.borrow().is_down());
        if !schedule.is_due(began.elapsed(), current, is_offline) {
            continue;
        }
        // Indentation would triple its size.
        let json = serde_json::to_vec(&Versioned { format: FORMAT, known: &shared.known.borrow() });
        let json = json.expect("its keys are text");
        let bytes = json.len();
        let written = artifacts::blocking(move || files::write(&path(), 0o600, &json)).await;
        match shared.report("saving", written) {
            Some(()) => schedule.record(began.elapsed(), current, bytes, is_offline),
            None => sleep(RECONSIDER).await,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Known>("1/autonomy-services.json");
    }
}
