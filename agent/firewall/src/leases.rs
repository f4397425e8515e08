//! Which pod has, or last had, each address. These outlive a boot.
//!
//! Other nodes know a pod by its address, and hear of a change only through a hub. So a pod gets its
//! own address back, and a new pod gets the one that has been free for longest.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use netpol::nftables::Endpoint;
use netpol::rules::{PodAddresses, PodId};
use serde::{Deserialize, Serialize};

use crate::sandbox::Sandbox;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leases {
    /// The one that was given out or released last comes last.
    leases: Vec<Lease>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Lease {
    address: Ipv4Addr,
    pod: PodId,
    /// `None` while the pod is not connected.
    sandbox: Option<Sandbox>,
    /// It is reserved, and the pod has yet to be connected at it for the first time.
    #[serde(default)]
    was_another_pods: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Reserved {
    pub address: Ipv4Addr,
    pub was_another_pods: bool,
}

impl Leases {
    /// `taken` are those that the plugin `host-local` would refuse. `None` if none is free.
    pub fn reserve(
        &mut self,
        pod: &PodId,
        cidr: Ipv4Net,
        taken: &BTreeSet<Ipv4Addr>,
    ) -> Option<Reserved> {
        // The first one is the bridge's.
        let mut usable = cidr.hosts().skip(1).filter(|address| !taken.contains(address));
        let mut free = self.leases.iter().filter(|lease| {
            lease.sandbox.is_none()
                && cidr.contains(&lease.address)
                && !taken.contains(&lease.address)
        });
        let leased = BTreeSet::from_iter(self.leases.iter().map(|lease| lease.address));
        let reserved = if let Some(own) = free.clone().rfind(|lease| lease.pod == *pod) {
            Reserved { address: own.address, was_another_pods: own.was_another_pods }
        } else if let Some(address) = usable.find(|address| !leased.contains(address)) {
            Reserved { address, was_another_pods: false }
        } else {
            Reserved { address: free.next()?.address, was_another_pods: true }
        };
        self.leases.retain(|lease| lease.sandbox.is_some() || cidr.contains(&lease.address));
        let Reserved { address, was_another_pods } = reserved;
        self.set(Lease { address, pod: pod.clone(), sandbox: None, was_another_pods });
        Some(reserved)
    }

    pub fn connect(&mut self, pod: PodId, address: Ipv4Addr, sandbox: Sandbox) {
        self.set(Lease { address, pod, sandbox: Some(sandbox), was_another_pods: false });
    }

    /// Says whether any was gone.
    pub fn disconnect(&mut self, is_gone: impl Fn(&Sandbox) -> bool) -> bool {
        let has_left = |lease: &mut Lease| lease.sandbox.as_ref().is_some_and(&is_gone);
        let released: Vec<_> = self.leases.extract_if(.., has_left).collect();
        let has_changed = !released.is_empty();
        self.leases.extend(released.into_iter().map(|lease| Lease { sandbox: None, ..lease }));
        has_changed
    }

    fn set(&mut self, lease: Lease) {
        self.leases.retain(|other| other.address != lease.address);
        self.leases.push(lease);
    }

    /// In the order of their addresses.
    pub fn endpoints(&self) -> Vec<Endpoint<'_>> {
        let connected = self.leases.iter().filter_map(|Lease { address, pod, sandbox, .. }| {
            let Sandbox { interface, mac, .. } = sandbox.as_ref()?;
            Some(Endpoint { pod, address: *address, interface, mac })
        });
        let mut endpoints = Vec::from_iter(connected);
        endpoints.sort_by_key(|endpoint| endpoint.address);
        endpoints
    }

    /// A pod that has two sandboxes for a while is at the newer one's address.
    pub fn addresses(&self) -> PodAddresses {
        let mut seen = BTreeSet::new();
        let connected = self.leases.iter().rev().filter(|lease| lease.sandbox.is_some());
        let newest = connected.filter(|lease| seen.insert(&lease.pod));
        newest.map(|lease| (lease.address, lease.pod.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use netpol::Name;

    use super::*;

    fn pod(uid: &str) -> PodId {
        PodId { name: Name::new("shop", "db-0"), uid: uid.into() }
    }

    /// Five addresses, from .2 to .6.
    fn start(leases: &mut Leases, uid: &str, taken: &[u8]) -> Option<(u8, bool)> {
        let taken = taken.iter().map(|&last| Ipv4Addr::new(10, 0, 0, last)).collect();
        let reserved = leases.reserve(&pod(uid), "10.0.0.0/29".parse().unwrap(), &taken)?;
        let sandbox = Sandbox { id: uid.into(), interface: "veth".into(), mac: String::new() };
        leases.connect(pod(uid), reserved.address, sandbox);
        Some((reserved.address.octets()[3], reserved.was_another_pods))
    }

    #[test]
    fn after_a_boot_each_pod_has_its_own_address_again_and_a_new_one_has_nobodys() {
        let mut leases = Leases::default();
        for uid in ["a", "b", "c"] {
            start(&mut leases, uid, &[]);
        }
        assert!(leases.disconnect(|_| true));
        assert_eq!(start(&mut leases, "new", &[]), Some((5, false)));
        assert_eq!(start(&mut leases, "c", &[]), Some((4, false)));
        assert_eq!(start(&mut leases, "a", &[]), Some((2, false)));
    }

    #[test]
    fn the_address_that_has_been_free_longest_changes_hands_first() {
        let mut leases = Leases::default();
        for uid in ["a", "b", "c", "d", "e"] {
            start(&mut leases, uid, &[]);
        }
        assert_eq!(start(&mut leases, "f", &[]), None);
        for uid in ["d", "a", "c"] {
            leases.disconnect(|sandbox| sandbox.id == uid);
        }
        let failed_start =
            leases.reserve(&pod("f"), "10.0.0.0/29".parse().unwrap(), &BTreeSet::new());
        assert!(failed_start.unwrap().was_another_pods);
        assert_eq!(start(&mut leases, "f", &[]), Some((5, true)));
        assert_eq!(start(&mut leases, "g", &[2]), Some((4, true)));
    }

    #[test]
    fn pods_that_start_at_once_get_different_addresses() {
        let mut leases = Leases::default();
        let cidr = "10.0.0.0/29".parse().unwrap();
        let mut reserve = |uid| leases.reserve(&pod(uid), cidr, &BTreeSet::new()).unwrap().address;
        assert_eq!(BTreeSet::from(["a", "b", "c", "d", "e"].map(&mut reserve)).len(), 5);
    }

    #[test]
    fn a_pod_with_two_sandboxes_is_reported_at_the_newer() {
        let mut leases = Leases::default();
        start(&mut leases, "a", &[]);
        assert_eq!(start(&mut leases, "a", &[]), Some((3, false)));
        assert_eq!(leases.addresses(), [(Ipv4Addr::new(10, 0, 0, 3), pod("a"))].into());
        assert_eq!(leases.endpoints().len(), 2);
    }

    #[test]
    fn what_was_stored_opens_whole() {
        test_support::formats::assert_kept::<Leases>("1/firewall-leases.json");
    }
}
