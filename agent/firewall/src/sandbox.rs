//! What the CNI's arguments and results say of a pod.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use model::paths::POD_BRIDGE;
use netpol::Name;
use netpol::rules::PodId;
use serde::{Deserialize, Serialize};

/// A pod's network namespace, as it is connected to the bridge.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    /// The container runtime's.
    pub id: String,
    /// The name of its veth on the host.
    pub interface: String,
    pub mac: String,
}

/// The result of the plugin `bridge`.
#[derive(Deserialize)]
pub struct CniResult {
    interfaces: Vec<CniInterface>,
    ips: Vec<CniAddress>,
}

#[derive(Deserialize)]
struct CniInterface {
    name: String,
    mac: String,
    /// Only the pod's end has one.
    sandbox: Option<String>,
}

#[derive(Deserialize)]
struct CniAddress {
    address: Ipv4Net,
}

impl CniResult {
    pub fn address(&self) -> Option<Ipv4Addr> {
        Some(self.ips.first()?.address.addr())
    }

    /// `None` also for a name or a MAC address that could not go into a rule as it is.
    pub fn sandbox(&self, id: &str) -> Option<Sandbox> {
        let mut on_host = self.interfaces.iter().filter(|end| end.sandbox.is_none());
        let interface = &on_host.find(|end| end.name != POD_BRIDGE)?.name;
        let mac = &self.interfaces.iter().find(|end| end.sandbox.is_some())?.mac;
        let is_plain = interface.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && mac.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b':');
        is_plain.then(|| Sandbox { id: id.into(), interface: interface.clone(), mac: mac.clone() })
    }
}

/// From the pairs in `CNI_ARGS`.
pub fn pod_of<'a>(arguments: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Option<PodId> {
    let value = |wanted| arguments.clone().find(|(key, _)| *key == wanted).map(|(_, value)| value);
    Some(PodId {
        name: Name::new(value("K8S_POD_NAMESPACE")?, value("K8S_POD_NAME")?),
        uid: value("K8S_POD_UID")?.into(),
    })
}
