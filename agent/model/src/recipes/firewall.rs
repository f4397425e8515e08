//! Opens a running firewall for kubelet, kube-proxy's health check and NodePorts. It never starts,
//! reloads or tightens one.

use super::{Built, Inputs};
use crate::resource::Spec;

const PORTS: [&str; 3] = ["10250", "10256", "30000-32767"];

pub fn ports(inputs: &Inputs) -> Built {
    let open =
        |firewall| PORTS.map(|ports| Spec::OpenPort { firewall, ports: ports.into() }.into());
    Ok(inputs.facts.firewall.into_iter().flat_map(open).collect())
}
