//! A node's map: what each hub says, merged, and kept on disk for a boot without them.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use artifacts::store;
use mesh::map::Peer;
use model::paths;
use serde::{Deserialize, Serialize};

use crate::link::Failure;
use crate::plane::{Entry, Relay};
use crate::wire::Outbox;

const FORMAT: u32 = 1;

pub type Map = BTreeMap<Ipv4Addr, Peer>;

/// One configured hub.
pub struct Hub {
    pub address: String,
    pub session: Option<Session>,
    pub failure: Option<Failure>,
}

pub struct Session {
    pub outbox: Arc<Outbox>,
    pub udp: Option<SocketAddr>,
    pub map: Map,
    pub synced: bool,
    /// A ping is overdue, so another hub had better relay.
    pub doubted: bool,
    /// The hub's networks are not those that the node has routes for.
    pub outdated: bool,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    peers: Vec<Peer>,
}

pub fn load() -> Map {
    let saved: Option<Saved> =
        store::load(Path::new(paths::OVERLAY_MAP), FORMAT).unwrap_or_else(|problem| {
            tracing::warn!("{}", problem.one_line());
            None
        });
    saved
        .into_iter()
        .flat_map(|saved| saved.peers)
        .map(|peer| (peer.member.address, peer))
        .collect()
}

pub fn save(map: &Map) -> model::Result<()> {
    store::overwrite(
        Path::new(paths::OVERLAY_MAP),
        FORMAT,
        &Saved { peers: map.values().cloned().collect() },
    )
}

fn synced(hubs: &[Hub]) -> impl Iterator<Item = &Session> {
    hubs.iter().filter_map(|hub| hub.session.as_ref()).filter(|session| session.synced)
}

/// With no hub, the last map holds. A hub that has just started knows no endpoints for those who
/// have yet to come back, so theirs are kept too.
pub fn merge(hubs: &[Hub], last: &Map) -> Map {
    let mut merged = Map::new();
    if synced(hubs).next().is_none() {
        merged.extend(
            last.iter().map(|(address, peer)| (*address, Peer { online: false, ..peer.clone() })),
        );
    }
    for (address, peer) in synced(hubs).flat_map(|session| &session.map) {
        if merged.get(address).is_some_and(|known| known.online) {
            continue;
        }
        let earlier = last
            .get(address)
            .filter(|old| old.member == peer.member && peer.candidates.endpoints.is_empty());
        merged.insert(
            *address,
            Peer { candidates: earlier.unwrap_or(peer).candidates.clone(), ..peer.clone() },
        );
    }
    merged
}

pub fn entries(hubs: &[Hub], map: &Map) -> Vec<Entry> {
    let entry = |(&address, peer): (&Ipv4Addr, &Peer)| {
        let through = synced(hubs)
            .filter(|session| session.map.get(&address).is_some_and(|there| there.online))
            .min_by_key(|session| session.doubted);
        Entry {
            member: peer.member.clone(),
            endpoints: peer.candidates.endpoints.clone(),
            relay: through.map(|session| Relay { outbox: session.outbox.clone(), label: address }),
        }
    };
    map.iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<super::Saved>("1/map.json");
    }
}
