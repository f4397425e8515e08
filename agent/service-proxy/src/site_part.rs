//! The little of the catalog that a site cannot do without, which is therefore saved at once.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use netpol::Name;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, Endpoint, Service, Slice};
use crate::reach::within;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SitePart {
    /// The addresses and pod CIDRs of the site's nodes.
    blocks: BTreeSet<Ipv4Net>,
    /// The cluster's DNS counts wherever it runs, since NetworkPolicy knows it by its endpoints.
    dns_services: BTreeSet<Name>,
    /// The endpoints among those, and their Services.
    catalog: Catalog,
}

impl SitePart {
    pub fn of(whole: &Catalog, blocks: &[Ipv4Net], cluster_dns: &[Ipv4Addr]) -> Self {
        let is_dns =
            |service: &Service| service.cluster_ip.is_some_and(|ip| cluster_dns.contains(&ip));
        let dns_services = whole.services.iter().filter(|(_, service)| is_dns(service));
        let mut part = Self {
            blocks: blocks.iter().copied().collect(),
            dns_services: dns_services.map(|(name, _)| name.clone()).collect(),
            catalog: Catalog::default(),
        };
        for (name, slice) in &whole.slices {
            let is_dns = part.dns_services.contains(&slice.service);
            let is_near = |endpoint: &&Endpoint| is_dns || within(blocks, endpoint.address);
            let endpoints = Vec::from_iter(slice.endpoints.iter().filter(is_near).cloned());
            if let Some(service) = whole.services.get(&slice.service)
                && !endpoints.is_empty()
            {
                part.catalog.services.insert(slice.service.clone(), service.clone());
                let near =
                    Slice { service: slice.service.clone(), ports: slice.ports.clone(), endpoints };
                part.catalog.slices.insert(name.clone(), near);
            }
        }
        part
    }

    /// Puts it in the place of what an older catalog says of the site.
    pub fn lay_over(self, whole: &mut Catalog) {
        let blocks = Vec::from_iter(self.blocks);
        for slice in whole.slices.values_mut() {
            let is_dns = self.dns_services.contains(&slice.service);
            slice.endpoints.retain(|endpoint| !is_dns && !within(&blocks, endpoint.address));
        }
        // A Service that has been deleted since may have had the address or the port of a new one.
        let addresses =
            BTreeSet::from_iter(self.catalog.services.values().flat_map(|it| it.cluster_ip));
        let node_ports = BTreeSet::from_iter(self.catalog.node_ports());
        whole.services.retain(|_, old| {
            old.cluster_ip.is_none_or(|address| !addresses.contains(&address))
                && old.node_ports().all(|port| !node_ports.contains(&port))
        });
        whole.services.extend(self.catalog.services);
        for (name, mut slice) in self.catalog.slices {
            slice
                .endpoints
                .extend(whole.slices.remove(&name).into_iter().flat_map(|old| old.endpoints));
            whole.slices.insert(name, slice);
        }
    }
}
