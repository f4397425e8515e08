//! The configuration in force, which a reload replaces.

use std::sync::Arc;

use mesh::map::Network;
use model::config::HubConfig;
use tokio::sync::watch;

#[derive(Clone)]
pub struct LiveConfig(watch::Sender<Arc<HubConfig>>);

pub fn network_of(config: &HubConfig) -> Network {
    Network { cidrs: config.cidrs(), gateway_networks: config.gateway_networks.clone() }
}

impl LiveConfig {
    pub fn new(config: HubConfig) -> Self {
        Self(watch::Sender::new(config.into()))
    }

    pub fn current(&self) -> Arc<HubConfig> {
        self.0.borrow().clone()
    }

    pub(crate) fn replace(&self, config: HubConfig) {
        self.0.send_replace(config.into());
    }

    /// Waits until that part of the configuration is no longer `was`.
    pub async fn until_changed<T: PartialEq>(&self, part: impl Fn(&HubConfig) -> T, was: &T) {
        let _ = self.0.subscribe().wait_for(|config| part(config) != *was).await;
    }

    /// Runs a task to its end, and starts it anew whenever the part that it depends on changes.
    pub async fn follow<T: PartialEq>(
        &self,
        part: impl Fn(&HubConfig) -> T,
        task: impl AsyncFn(&HubConfig),
    ) {
        loop {
            let config = self.current();
            let was = part(&config);
            tokio::select! {
                () = task(&config) => return,
                () = self.until_changed(&part, &was) => {}
            }
        }
    }
}
