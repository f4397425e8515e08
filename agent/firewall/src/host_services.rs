//! Follows what pods of the host's network listen on, and which name servers pods are given.

use std::time::Duration;

use host::interfaces::name_servers_in;
use host::listeners::PodListeners;
use netpol::nftables::HostServices;
use tokio::time::sleep;

use crate::state::FirewallState;

const INTERVAL: Duration = Duration::from_secs(2);

pub struct ServiceScanner<'a> {
    state: &'a FirewallState,
    listeners: PodListeners,
}

impl<'a> ServiceScanner<'a> {
    pub fn after_first_scan(state: &'a FirewallState) -> Self {
        let mut scanner = Self { state, listeners: PodListeners::default() };
        scanner.scan();
        scanner
    }

    pub async fn run(&mut self) -> ! {
        loop {
            sleep(INTERVAL).await;
            self.scan();
        }
    }

    fn scan(&mut self) {
        let state = self.state;
        let pod_listeners = self.listeners.find();
        state.listener_failure.replace(pod_listeners.as_ref().err().map(|problem| {
            problem
                .clone()
                .during("pods on the host's network cannot be reached through the overlay")
        }));
        let mut resolvers = name_servers_in(&state.settings.resolv_conf);
        resolvers.extend(&state.settings.cluster_dns);
        let found = HostServices {
            pod_listeners: pod_listeners.unwrap_or_default(),
            resolvers: resolvers.into_iter().collect(),
        };
        if *state.host_services.borrow() != found {
            state.host_services.send_replace(found);
        }
    }
}
