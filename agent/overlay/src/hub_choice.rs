//! Which addresses a node dials. It dials every configured one, since a site may have its own way to
//! a hub, and the advertised address of each hub that those do not lead to.

use std::collections::BTreeSet;

use mesh::map::ListedHub;

use crate::peer_map::Hub;

/// The hubs that any connected hub lists, since one may lag. While none lists any, the last hold.
pub fn listed(hubs: &[Hub], last: &[ListedHub]) -> Vec<ListedHub> {
    let connections = hubs.iter().flat_map(|hub| &hub.connection);
    let told = BTreeSet::from_iter(connections.flat_map(|connection| connection.listed.clone()));
    if told.is_empty() { last.to_vec() } else { Vec::from_iter(told) }
}

/// Adds the learnt addresses that are needed, and takes out those that no longer are.
pub fn follow(hubs: &mut Vec<Hub>, listed: &[ListedHub]) {
    let mut wanted = Vec::new();
    for ListedHub { name, address } in listed {
        let leading_there = hubs.iter().filter(|hub| hub.reaches() == Some(name));
        // An address that works is not given up for one that may not.
        wanted.extend(match leading_there.min_by_key(|hub| hub.is_learnt) {
            Some(hub) => Some(hub.address.clone()),
            None => address.clone(),
        });
    }
    hubs.retain(|hub| !hub.is_learnt || wanted.contains(&hub.address));
    for address in wanted {
        if hubs.iter().all(|hub| hub.address != address) {
            hubs.push(Hub::new(&address, true));
        }
    }
}

/// Whether nothing is lost by its failure, because every hub is connected at another address.
pub fn is_unused(hub: &Hub, hubs: &[Hub], listed: &[ListedHub]) -> bool {
    let is_reached = |one: &ListedHub| hubs.iter().any(|hub| hub.reaches() == Some(&one.name));
    hub.reaches().is_none() && !listed.is_empty() && listed.iter().all(is_reached)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peer_map::HubConnection;
    use crate::peer_map::tests::whole_map;

    /// Each hub advertises its own name, but for `mute`.
    fn list(names: &[&str]) -> Vec<ListedHub> {
        let address = |name: &str| (name != "mute").then(|| name.to_owned());
        names.iter().map(|&name| ListedHub { name: name.into(), address: address(name) }).collect()
    }

    struct Node {
        hubs: Vec<Hub>,
        listed: Vec<ListedHub>,
    }

    impl Node {
        fn boot(configured: &str, saved: &[&str]) -> Self {
            let mut node = Self { hubs: vec![Hub::new(configured, false)], listed: list(saved) };
            node.follow();
            node
        }

        fn follow(&mut self) {
            self.listed = listed(&self.hubs, &self.listed);
            follow(&mut self.hubs, &self.listed);
        }

        fn set(&mut self, address: &str, connection: Option<HubConnection>) {
            let hub = self.hubs.iter_mut().find(|hub| hub.address == address).unwrap();
            hub.connection = connection;
            self.follow();
        }

        fn hears(&mut self, address: &str, name: &str, listed: Vec<ListedHub>) {
            let connection = HubConnection {
                name: name.into(),
                listed,
                map: whole_map([]),
                ..Default::default()
            };
            self.set(address, Some(connection));
        }

        fn dials(&self) -> Vec<&str> {
            self.hubs.iter().map(|hub| &*hub.address).collect()
        }

        fn unused(&self) -> Vec<&str> {
            let unused = self.hubs.iter().filter(|hub| is_unused(hub, &self.hubs, &self.listed));
            unused.map(|hub| &*hub.address).collect()
        }
    }

    #[test]
    fn a_hub_is_dialled_until_no_connected_hub_lists_it() {
        let mut node = Node::boot("a", &[]);
        node.hears("a", "a", list(&["a", "b", "c", "mute"]));
        assert_eq!(node.dials(), ["a", "b", "c"]);
        node.hears("b", "b", list(&["a", "b", "c"]));
        node.hears("a", "a", list(&["a", "b"]));
        assert_eq!(node.dials(), ["a", "b", "c"]);
        node.hears("b", "b", list(&["a", "b"]));
        assert_eq!(node.dials(), ["a", "b"]);
    }

    #[test]
    fn an_outage_or_an_older_hub_takes_no_hub_away() {
        let mut node = Node::boot("a", &["a", "b"]);
        assert_eq!(node.dials(), ["a", "b"]);
        node.hears("a", "a", Vec::new());
        assert_eq!(node.dials(), ["a", "b"]);
        assert!(node.unused().is_empty());
    }

    #[test]
    fn a_configured_address_displaces_the_advertised_one_of_its_hub() {
        let mut node = Node::boot("private", &["a"]);
        node.hears("a", "a", list(&["a"]));
        node.hears("private", "a", list(&["a"]));
        assert_eq!(node.dials(), ["private"]);
        node.set("private", None);
        assert_eq!(node.dials(), ["private", "a"]);
    }

    #[test]
    fn a_new_advertised_address_is_taken_once_the_old_one_fails() {
        let mut node = Node::boot("gone", &["b"]);
        let moved = vec![ListedHub { name: "b".into(), address: Some("new".into()) }];
        node.hears("b", "b", moved);
        assert_eq!(node.dials(), ["gone", "b"]);
        node.set("b", None);
        assert_eq!(node.dials(), ["gone", "new"]);
    }

    #[test]
    fn a_configured_hub_that_is_down_counts_until_it_is_retired() {
        let mut node = Node::boot("a", &["a", "b"]);
        node.hears("b", "b", list(&["a", "b"]));
        assert!(node.unused().is_empty());
        node.hears("b", "b", list(&["b"]));
        assert_eq!(node.unused(), ["a"]);
        node.set("b", None);
        assert!(node.unused().is_empty());
    }
}
