//! `policy explain`: whether the cluster's NetworkPolicies allow one connection.

mod arguments;

use std::net::Ipv4Addr;

use cluster::admin::Admin;
use model::components::pod_network::{DEFAULT_DENY, ENFORCES_POLICY, HAS_POD_GROUPS, LABEL};
use model::{Problem, Result};
use netpol::Name;
use netpol::explain::{Decision, Flow, Party};
use netpol::pod::{ApiPod, Pod, Protocol};
use netpol::policy::Direction;
use serde::Serialize;

pub use self::arguments::{Destination, Target};

#[derive(Serialize)]
pub struct Explanation {
    pub allowed: bool,
    pub source: String,
    pub destination: String,
    pub protocol: Protocol,
    pub port: u16,
    /// Why no policy can deny it.
    pub exemption: Option<&'static str>,
    pub egress: Decision,
    pub ingress: Decision,
    /// Where what happens may differ from what the policies say.
    pub notes: Vec<String>,
}

/// A [`Target`] as the cluster knows it.
struct End {
    address: Ipv4Addr,
    pod: Option<(Name, Pod)>,
    /// Of the pod's node.
    node_address: Option<Ipv4Addr>,
}

impl End {
    /// `None` if it has no address.
    fn of_pod(pod: ApiPod) -> Option<Self> {
        let name = Name::of(&pod.metadata);
        let node_address = pod.status.as_ref().and_then(|status| status.node_address.parse().ok());
        if pod.spec.host_network {
            return Some(Self { address: node_address?, pod: None, node_address });
        }
        let pod = Pod::of(pod)?;
        Some(Self { address: pod.address?, pod: Some((name, pod)), node_address })
    }

    fn party(&self) -> Party<'_> {
        Party { address: self.address, pod: self.pod.as_ref().map(|(name, pod)| (name, pod)) }
    }

    fn title(&self) -> String {
        self.pod.as_ref().map_or_else(|| self.address.to_string(), |(name, _)| name.to_string())
    }
}

async fn resolve(admin: &Admin, target: &Target) -> Result<End> {
    match target {
        Target::Pod { namespace, name } => {
            let unusable = |cause| {
                let fix = format!("Pick a running one from `kubectl get pods -n {namespace}`.");
                Problem::new(format!("cannot use the pod {namespace}/{name}"), cause, fix)
            };
            let pod = admin.pod(namespace, name).await?.ok_or_else(|| unusable("there is none"))?;
            End::of_pod(pod).ok_or_else(|| unusable("it has no IPv4 address"))
        }
        &Target::Address(address) => {
            if let Some(pod) = admin.pods_at(address).await?.into_iter().find_map(End::of_pod) {
                return Ok(pod);
            }
            if let Some(service) = admin.service_at(address).await? {
                return Err(Problem::new(
                    format!("cannot use {address}"),
                    format!("it is the Service {service}, and policies judge the pods behind one"),
                    "Name one of its pods, with the Service's target port.",
                ));
            }
            Ok(End { address, pod: None, node_address: None })
        }
    }
}

pub async fn explain(admin: &Admin, source: &Target, to: &Destination) -> Result<Explanation> {
    let (source, destination) =
        tokio::try_join!(resolve(admin, source), resolve(admin, &to.target))?;
    let mut explanation = Explanation {
        allowed: true,
        source: source.title(),
        destination: destination.title(),
        protocol: to.protocol,
        port: to.port,
        exemption: exemption(&source, &destination),
        egress: Decision::default(),
        ingress: Decision::default(),
        notes: Vec::new(),
    };
    if explanation.exemption.is_some() {
        return Ok(explanation);
    }

    let pods = [&source, &destination].into_iter().filter_map(|end| end.pod.as_ref());
    let namespaces = Vec::from_iter(pods.clone().map(|(name, _)| name.namespace()));
    let mut policies = admin.policy_set(&namespaces).await?;
    let nodes = Vec::from_iter(pods.map(|(_, pod)| &pod.node));
    let leaves_node = nodes.len() < 2 || nodes[0] != nodes[1];
    for name in nodes {
        let annotations = admin.node(name).await?.map(|node| node.annotations).unwrap_or_default();
        if annotations.contains_key(DEFAULT_DENY) {
            policies.default_deny_nodes.insert(name.clone());
        }
        if leaves_node && annotations.contains_key(HAS_POD_GROUPS) {
            explanation
                .notes
                .push(format!("The security groups of the node {name} must allow it too."));
        }
    }
    let flow = Flow {
        source: source.party(),
        destination: destination.party(),
        protocol: to.protocol,
        port: to.port,
    };
    explanation.egress = policies.decide(&flow, Direction::Egress);
    explanation.ingress = policies.decide(&flow, Direction::Ingress);
    for (end, decision) in [(&source, &explanation.egress), (&destination, &explanation.ingress)] {
        if let Some((_, pod)) = &end.pod
            && !decision.is_allowed()
        {
            explanation.allowed = false;
            explanation.notes.extend(doubt_of_enforcement(admin, &pod.node).await?);
        }
    }
    explanation.notes.dedup();
    Ok(explanation)
}

fn exemption(source: &End, destination: &End) -> Option<&'static str> {
    if source.pod.is_some() && source.address == destination.address {
        Some("a pod always reaches itself")
    } else if destination.pod.is_some() && destination.node_address == Some(source.address) {
        Some("a node always reaches its own pods")
    } else {
        None
    }
}

async fn doubt_of_enforcement(admin: &Admin, name: &str) -> Result<Option<String>> {
    let Some(node) = admin.node(name).await? else { return Ok(None) };
    Ok(if !node.labels.contains_key(LABEL) {
        Some(format!("The node {name} has another CNI, which may not enforce this."))
    } else if !node.annotations.contains_key(ENFORCES_POLICY) {
        Some(format!(
            "The node {name} does not enforce this yet. `nodegraft status` there says why."
        ))
    } else {
        None
    })
}
