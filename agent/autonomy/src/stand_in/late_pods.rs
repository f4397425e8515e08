//! Sends kubelet the pods that have had to wait for a device plugin.

use std::path::Path;
use std::time::{Duration, SystemTime};

use futures::Stream;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use super::api::SavedApi;
use super::devices;
use crate::kubelet;

const POLL: Duration = Duration::from_secs(1);

/// Holds the events for all pods with devices that kubelet may have. One that it has already changes nothing.
#[derive(Default)]
pub struct LatePods(watch::Sender<String>);

impl LatePods {
    /// Says whether kubelet is running, without which nothing is known.
    pub async fn look(&self, api: &SavedApi<'_>) -> bool {
        let Ok(Some(kubelet)) = kubelet::look().await else { return false };
        let before = api.plugins.awaited();
        let started = SystemTime::now() - kubelet.age;
        api.plugins.update(Path::new(devices::CHECKPOINT), &kubelet.invocation, started);
        if api.plugins.awaited() != before {
            let mut pods = api.pods();
            pods.retain(|pod| devices::resources_of(pod).any(|name| name.contains('/')));
            let event = |pod| format!("{}\n", json!({"type": "ADDED", "object": pod}));
            self.0.send_replace(pods.into_iter().map(event).collect());
        }
        true
    }

    pub async fn follow(&self, api: &SavedApi<'_>) -> ! {
        loop {
            sleep(POLL).await;
            if !api.plugins.awaited().is_empty() {
                self.look(api).await;
            }
        }
    }

    pub fn watch(&self) -> impl Stream<Item = std::io::Result<String>> + use<> {
        let mut events = self.0.subscribe();
        events.mark_changed();
        futures::stream::unfold(events, async |mut events| {
            events.changed().await.ok()?;
            let lines = events.borrow_and_update().clone();
            Some((Ok(lines), events))
        })
    }
}
