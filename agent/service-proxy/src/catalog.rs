//! The cluster's Services and their endpoints, as a hub sends them and a node saves them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use netpol::Name;
use netpol::pod::Protocol;
use serde::{Deserialize, Serialize};

/// Of Services, slices, ports and addresses together.
pub const MAX_ENTRIES: usize = 200_000;
/// Enough for a slice of 1,000 endpoints with the longest names.
pub const MAX_CHANGE_BYTES: usize = 1 << 20;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    /// `None` if it is headless or an ExternalName.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_ip: Option<Ipv4Addr>,
    #[serde(skip_serializing_if = "is_default")]
    pub external_name: Option<String>,
    pub ports: Vec<Port>,
    #[serde(skip_serializing_if = "is_default")]
    pub external_ips: Vec<Ipv4Addr>,
    #[serde(skip_serializing_if = "is_default")]
    pub load_balancer_ips: Vec<Ipv4Addr>,
    /// Who may call the load balancer's addresses. `None` is everybody.
    #[serde(skip_serializing_if = "is_default")]
    pub source_ranges: Option<Vec<Ipv4Net>>,
    #[serde(skip_serializing_if = "is_default")]
    pub is_internally_local: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub is_externally_local: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_affinity: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub publishes_unready: bool,
    /// kube-proxy leaves it to another proxy.
    #[serde(skip_serializing_if = "is_default")]
    pub has_other_proxy: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    #[serde(default, skip_serializing_if = "is_default")]
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_port: Option<u16>,
}

/// An EndpointSlice.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    pub service: Name,
    pub ports: Vec<Port>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: Ipv4Addr,
    #[serde(default, skip_serializing_if = "is_default")]
    pub state: State,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hostname: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub zone: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Ready,
    Terminating,
    /// The cluster also says this of every pod on a node that it has lost sight of.
    #[serde(other)]
    Unready,
}

/// One line from a hub. `None` is a deletion.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Change {
    Service {
        name: Name,
        service: Option<Service>,
    },
    Slice {
        name: Name,
        slice: Option<Slice>,
    },
    /// The changes so far are the whole catalog.
    Synced,
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Catalog {
    pub services: BTreeMap<Name, Service>,
    pub slices: BTreeMap<Name, Slice>,
}

impl Service {
    pub fn node_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.iter().filter_map(|port| port.node_port)
    }

    fn entries(&self) -> usize {
        let ranges = self.source_ranges.as_ref().map_or(0, Vec::len);
        1 + self.ports.len() + self.external_ips.len() + self.load_balancer_ips.len() + ranges
    }
}

impl Slice {
    fn entries(&self) -> usize {
        1 + self.ports.len() + self.endpoints.len()
    }
}

impl Catalog {
    pub fn slices_of<'a>(&'a self, service: &'a Name) -> impl Iterator<Item = &'a Slice> {
        let nearby = netpol::in_namespace(&self.slices, service.namespace());
        nearby.map(|(_, slice)| slice).filter(move |slice| slice.service == *service)
    }

    pub fn node_ports(&self) -> impl Iterator<Item = u16> {
        self.services.values().flat_map(Service::node_ports)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.slices.values().flat_map(|slice| &slice.endpoints)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct TooLarge;

/// Holds a catalog that starts empty to [`MAX_ENTRIES`].
#[derive(Default)]
pub struct Bound {
    entries: usize,
}

impl Bound {
    /// A change that does not fit is left out.
    pub fn apply(&mut self, catalog: &mut Catalog, change: Change) -> Result<(), TooLarge> {
        match change {
            Change::Service { name, service } => {
                self.set(&mut catalog.services, name, service, Service::entries)
            }
            Change::Slice { name, slice } => {
                self.set(&mut catalog.slices, name, slice, Slice::entries)
            }
            Change::Synced | Change::Unknown => Ok(()),
        }
    }

    fn set<T>(
        &mut self,
        objects: &mut BTreeMap<Name, T>,
        name: Name,
        object: Option<T>,
        entries: fn(&T) -> usize,
    ) -> Result<(), TooLarge> {
        let others = self.entries - objects.get(&name).map_or(0, entries);
        let total = others + object.as_ref().map_or(0, entries);
        if total > MAX_ENTRIES {
            return Err(TooLarge);
        }
        self.entries = total;
        match object {
            Some(object) => objects.insert(name, object),
            None => objects.remove(&name),
        };
        Ok(())
    }
}
