//! A node's map: what each hub says, merged, and kept on disk for a boot without them.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use artifacts::store;
use mesh::map::{ListedHub, MapEntry, Role};
use model::paths;
use serde::{Deserialize, Serialize};

use crate::hub_client::HubError;
use crate::plane::{PeerConfig, Relay, UdpRelay};
use crate::wire::Outbox;

const FORMAT: u32 = 1;

pub type PeerMap = BTreeMap<Ipv4Addr, MapEntry>;

/// One address at which the node dials a hub.
pub struct Hub {
    pub address: String,
    /// A hub has named it, and the configuration has not.
    pub is_learnt: bool,
    pub connection: Option<HubConnection>,
    pub error: Option<HubError>,
}

impl Hub {
    pub fn new(address: &str, is_learnt: bool) -> Self {
        Self { address: address.to_owned(), is_learnt, connection: None, error: None }
    }

    /// The name of the hub, once that has sent its map.
    pub fn reaches(&self) -> Option<&String> {
        self.connection.as_ref().filter(|connection| connection.synced).map(|hub| &hub.name)
    }

    pub fn set_connected(&mut self, connection: HubConnection) {
        self.connection = Some(connection);
        self.error = None;
    }
}

#[derive(Default)]
pub struct HubConnection {
    pub name: String,
    /// The cluster's hubs, as this one has them.
    pub listed: Vec<ListedHub>,
    pub outbox: Arc<Outbox>,
    pub udp: Option<SocketAddr>,
    pub udp_relay: Option<Arc<UdpRelay>>,
    pub map: PeerMap,
    pub synced: bool,
    /// Another hub had better relay meanwhile.
    pub ping_overdue: bool,
    /// The hub's networks are not those that the node has routes for.
    pub outdated: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedMap {
    peers: Vec<MapEntry>,
}

pub fn load() -> PeerMap {
    let saved: Option<SavedMap> = store::load(Path::new(paths::OVERLAY_MAP), FORMAT)
        .unwrap_or_else(|problem| {
            tracing::warn!("{}", problem.one_line());
            None
        });
    saved
        .into_iter()
        .flat_map(|saved| saved.peers)
        .map(|peer| (peer.member.address, peer))
        .collect()
}

pub fn save(map: &PeerMap) -> model::Result<()> {
    store::overwrite(
        Path::new(paths::OVERLAY_MAP),
        FORMAT,
        &SavedMap { peers: map.values().cloned().collect() },
    )
}

fn synced(hubs: &[Hub]) -> impl Iterator<Item = &HubConnection> {
    hubs.iter().filter_map(|hub| hub.connection.as_ref()).filter(|connection| connection.synced)
}

/// With no hub, the last map holds. A hub that has just started knows no endpoints for those who
/// have yet to come back, so theirs are kept too.
pub fn merge(hubs: &[Hub], last: &PeerMap) -> PeerMap {
    let mut merged = PeerMap::new();
    if synced(hubs).next().is_none() {
        merged.extend(
            last.iter()
                .map(|(address, peer)| (*address, MapEntry { online: false, ..peer.clone() })),
        );
    }
    for (address, peer) in synced(hubs).flat_map(|connection| &connection.map) {
        if merged.get(address).is_some_and(|known| known.online) {
            continue;
        }
        let mut entry = peer.clone();
        if entry.candidates.endpoints.is_empty()
            && let Some(earlier) = last.get(address).filter(|earlier| earlier.member == peer.member)
        {
            entry.candidates = earlier.candidates.clone();
        }
        merged.insert(*address, entry);
    }
    merged
}

pub fn peer_configs(hubs: &[Hub], map: &PeerMap) -> Vec<PeerConfig> {
    let config = |(&address, peer): (&Ipv4Addr, &MapEntry)| {
        let relaying = synced(hubs)
            .filter(|connection| connection.map.get(&address).is_some_and(|entry| entry.online))
            .min_by_key(|connection| connection.ping_overdue);
        PeerConfig {
            member: peer.member.clone(),
            endpoints: peer.candidates.endpoints.clone(),
            relay: relaying.map(|connection| Relay {
                outbox: connection.outbox.clone(),
                label: address,
                udp: connection.udp_relay.clone().filter(|_| peer.member.role == Role::Node),
            }),
        }
    };
    map.iter().map(config).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::SavedMap>("1/map.json");
    }
}
