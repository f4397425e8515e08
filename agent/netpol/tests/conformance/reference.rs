//! NetworkPolicy as Kubernetes' manual states it, read straight from the JSON for each connection. It
//! uses nothing of the crate that it checks.

use std::net::Ipv4Addr;

use serde_json::Value;

#[derive(Debug, Clone, Copy)]
pub struct Connection {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    /// As the API spells it.
    pub protocol: &'static str,
    pub port: u16,
}

pub struct Objects<'a> {
    pub namespaces: Vec<&'a Value>,
    pub pods: Vec<&'a Value>,
    pub policies: Vec<&'a Value>,
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let mut pairs = selector["matchLabels"].as_object().into_iter().flatten();
    pairs.all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[expression["key"].as_str().unwrap()];
            match expression["operator"].as_str().unwrap() {
                "In" => list(&expression["values"]).contains(value),
                "NotIn" => !list(&expression["values"]).contains(value),
                "Exists" => !value.is_null(),
                "DoesNotExist" => value.is_null(),
                other => panic!("{other}"),
            }
        })
}

fn is_in_cidr(address: Ipv4Addr, cidr: &Value) -> bool {
    let (network, length) = cidr.as_str().unwrap().split_once('/').unwrap();
    let Ok(network) = network.parse::<Ipv4Addr>() else { return false };
    let differing = u64::from(network.to_bits() ^ address.to_bits());
    differing >> (32 - length.parse::<u32>().unwrap()) == 0
}

fn protocol_of(port: &Value) -> &str {
    port["protocol"].as_str().unwrap_or("TCP")
}

impl Objects<'_> {
    /// `is_policed` says at which addresses a pod's own policies count.
    pub fn allow_only_at(
        &self,
        connection: Connection,
        is_policed: impl Fn(Ipv4Addr) -> bool,
    ) -> bool {
        let Connection { source, destination, .. } = connection;
        let allow_at =
            |own, peer, words| !is_policed(own) || self.allow_at(own, peer, words, connection);
        source == destination
            || (allow_at(source, destination, ["Egress", "egress", "to"])
                && allow_at(destination, source, ["Ingress", "ingress", "from"]))
    }

    fn pod_at(&self, address: Ipv4Addr) -> Option<&Value> {
        self.pods.iter().copied().find(|pod| {
            pod["status"]["podIPs"][0]["ip"] == address.to_string()
                && pod["status"]["phase"] == "Running"
                && pod["spec"]["hostNetwork"] != true
        })
    }

    fn allow_at(
        &self,
        own: Ipv4Addr,
        peer: Ipv4Addr,
        [policy_type, rules, peers]: [&str; 3],
        connection: Connection,
    ) -> bool {
        let Some(pod) = self.pod_at(own) else { return true };
        let mut is_isolated = false;
        for policy in &self.policies {
            let spec = &policy["spec"];
            let has_type = match list(&spec["policyTypes"]) {
                [] => policy_type == "Ingress" || !list(&spec["egress"]).is_empty(),
                types => types.iter().any(|listed| listed == policy_type),
            };
            let namespace = &policy["metadata"]["namespace"];
            if !has_type
                || *namespace != pod["metadata"]["namespace"]
                || !selects(&spec["podSelector"], pod)
            {
                continue;
            }
            is_isolated = true;
            for rule in list(&spec[rules]) {
                let peers = list(&rule[peers]);
                let ports = list(&rule["ports"]);
                if (peers.is_empty()
                    || peers.iter().any(|listed| self.is_peer(listed, namespace, peer)))
                    && (ports.is_empty() || ports.iter().any(|port| self.is_port(port, connection)))
                {
                    return true;
                }
            }
        }
        !is_isolated
    }

    fn is_peer(&self, peer: &Value, policy_namespace: &Value, address: Ipv4Addr) -> bool {
        let block = &peer["ipBlock"];
        if !block.is_null() {
            return is_in_cidr(address, &block["cidr"])
                && !list(&block["except"]).iter().any(|cidr| is_in_cidr(address, cidr));
        }
        let Some(pod) = self.pod_at(address) else { return false };
        let name = &pod["metadata"]["namespace"];
        let is_in_namespace = match &peer["namespaceSelector"] {
            Value::Null => name == policy_namespace,
            selector => {
                let mut namespaces = self.namespaces.iter();
                namespaces.any(|namespace| {
                    namespace["metadata"]["name"] == *name && selects(selector, namespace)
                })
            }
        };
        is_in_namespace && selects(&peer["podSelector"], pod)
    }

    fn is_port(&self, port: &Value, connection: Connection) -> bool {
        let number = u64::from(connection.port);
        if protocol_of(port) != connection.protocol {
            return false;
        }
        match &port["port"] {
            Value::Null => true,
            name @ Value::String(_) => self.pod_at(connection.destination).is_some_and(|pod| {
                let containers = list(&pod["spec"]["containers"]).iter();
                containers.flat_map(|container| list(&container["ports"])).any(|declared| {
                    declared["name"] == *name
                        && protocol_of(declared) == connection.protocol
                        && declared["containerPort"] == number
                })
            }),
            first => {
                let first = first.as_u64().unwrap();
                (first..=port["endPort"].as_u64().unwrap_or(first)).contains(&number)
            }
        }
    }
}
