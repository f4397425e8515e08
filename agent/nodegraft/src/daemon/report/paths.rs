//! The peers' paths, made steady enough to be published.

use std::collections::BTreeMap;

use cluster::node_report::{OverlayReport, PeersByPath};
use overlay::control::{PathKind, Status};

/// The bytes that the peers' names may take. That is about a hundred names.
const NAMES_BUDGET: usize = 2400;

#[derive(Clone, PartialEq, Eq)]
struct Path {
    kind: PathKind,
    relay_protocol: Option<String>,
    reason: String,
    /// A hub has the peer connected.
    online: bool,
}

/// A path counts once two samples in a row agree on it, and stays when the traffic ends. So neither the
/// relayed start of a connection nor traffic that comes and goes changes the report.
#[derive(Default)]
pub struct PathMemory {
    /// `None` while no overlay runs.
    nat: Option<String>,
    settled: BTreeMap<String, Path>,
    last_sample: BTreeMap<String, Path>,
}

impl PathMemory {
    /// Returns whether some path waits for a second sample.
    pub fn sample(&mut self, status: Option<Status>) -> bool {
        let nat = status.as_ref().map(|status| format!("{:?}", status.nat).to_lowercase());
        if nat != self.nat {
            // The reasons were about another network.
            *self = Self { nat, ..Self::default() };
        }
        let peers = status.into_iter().flat_map(|status| status.peers);
        let sample: BTreeMap<_, _> = peers
            .map(|peer| {
                (
                    peer.name,
                    Path {
                        kind: peer.path,
                        relay_protocol: peer.relay_protocol,
                        reason: peer.reason,
                        online: peer.online,
                    },
                )
            })
            .collect();
        self.settled.retain(|name, _| sample.contains_key(name));
        let mut is_unsettled = false;
        for (name, path) in &sample {
            let is_idle = path.kind == PathKind::Idle;
            let stays = |known: &Path| known == path || (is_idle && known.online && path.online);
            if self.settled.get(name).is_some_and(stays) {
                continue;
            }
            if is_idle || self.last_sample.get(name) == Some(path) {
                self.settled.insert(name.clone(), path.clone());
            } else {
                is_unsettled = true;
            }
        }
        self.last_sample = sample;
        is_unsettled
    }

    pub fn peer_count(&self) -> usize {
        self.last_sample.len()
    }

    /// Relayed peers are named first. Idle ones are named only if all fit, so that in a large fleet a
    /// node that joins or goes offline does not change every other's report.
    pub fn report(&self) -> Option<OverlayReport> {
        let mut report = OverlayReport { nat: self.nat.clone()?, ..OverlayReport::default() };
        let size = |name: &String| name.len() + r#""","#.len();
        let all_fit = self.settled.keys().map(size).sum::<usize>() <= NAMES_BUDGET;
        report.is_partial = !all_fit;
        let mut used = 0;
        for kind in [PathKind::Relay, PathKind::Direct, PathKind::Lan, PathKind::Idle] {
            let mut by_reason = BTreeMap::<_, Vec<_>>::new();
            for (name, path) in self.settled.iter().filter(|(_, path)| path.kind == kind) {
                report.relayed += usize::from(kind == PathKind::Relay);
                used += size(name);
                if all_fit || (kind != PathKind::Idle && used <= NAMES_BUDGET) {
                    let group = (&path.reason, &path.relay_protocol);
                    by_reason.entry(group).or_default().push(name.clone());
                }
            }
            report.paths.extend(by_reason.into_iter().map(|((reason, protocol), peers)| {
                PeersByPath {
                    path: kind.to_string(),
                    relay_protocol: protocol.clone(),
                    reason: reason.clone(),
                    peers,
                }
            }));
        }
        Some(report)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A peer for each path. One whose path ends in `!` is offline.
    fn status(paths: &[&str]) -> Option<Status> {
        let peer = |(index, path): (usize, &&str)| {
            json!({
                "name": format!("mi-{index:017}"), "address": "10.0.0.1", "mtu": 1280,
                "path": path.trim_end_matches('!'), "reason": path, "online": !path.ends_with('!'),
            })
        };
        let peers: Vec<_> = paths.iter().enumerate().map(peer).collect();
        let status = json!({
            "address": "10.0.0.2", "mtu": 1280, "nat": "hard", "hubs": [], "peers": peers, "dropped": {},
        });
        Some(serde_json::from_value(status).unwrap())
    }

    fn settled(paths: &[&str]) -> OverlayReport {
        let mut memory = PathMemory::default();
        memory.sample(status(paths));
        assert!(!memory.sample(status(paths)));
        memory.report().unwrap()
    }

    #[test]
    fn a_path_counts_once_it_is_seen_twice_and_outlasts_its_traffic() {
        let mut memory = PathMemory::default();
        for (seen, reported) in [
            ("idle", "idle"),
            ("relay", "idle"),
            ("direct", "idle"),
            ("direct", "direct"),
            ("idle", "direct"),
            ("relay", "direct"),
            ("direct", "direct"),
            ("idle!", "idle!"),
            ("relay!", "idle!"),
            ("relay!", "relay!"),
            ("idle", "idle"),
        ] {
            memory.sample(status(&[seen]));
            assert_eq!(memory.report().unwrap().paths[0].reason, reported, "after {seen}");
        }
        memory.sample(None);
        assert_eq!(memory.report(), None);
    }

    #[test]
    fn thousands_of_peers_are_counted_in_a_small_report() {
        let report = settled(&["direct", "relay", "idle"].repeat(2000));
        assert_eq!((&*report.nat, report.relayed, report.is_partial), ("hard", 2000, true));
        assert!(report.paths.iter().all(|group| group.path == "relay"));
        assert!(json!(report).to_string().len() < 2600);
    }

    #[test]
    fn idle_peers_of_a_large_fleet_do_not_change_the_report() {
        let fleet = [vec!["relay"], vec!["idle"; 500]].concat();
        assert_eq!(settled(&fleet), settled(&[&fleet[..], &["idle!", "idle"]].concat()));
    }
}
