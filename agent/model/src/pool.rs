//! Groups of nodes: what a machine must be to join one, and which subnets and how much capacity it gets.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::names::is_dns_name;

pub const LABEL: &str = "karpenter.sh/nodepool";
/// No node can give itself a label under this prefix.
pub const RESTRICTED_LABEL: &str = "node-restriction.kubernetes.io/nodepool";
pub const INSTANCE_TYPE_LABEL: &str = "node.kubernetes.io/instance-type";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pool {
    pub name: String,
    #[serde(skip)]
    pub requirements: Vec<Requirement>,
    pub limits: Limits,
    pub node_subnets: Vec<Term>,
    pub pod_subnets: Vec<Term>,
    /// At a first join, each selector of security groups by its name, for the hub to check.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub group_selectors: BTreeMap<String, Vec<Term>>,
}

/// For all of a pool's nodes together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Limits {
    pub cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Capacity {
    pub cpu_millis: u64,
    pub memory_bytes: u64,
}

/// One of the CIDRs that a hub allocates from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subnet {
    pub id: String,
    pub cidr: Ipv4Net,
    /// The prefix length of what one node gets.
    pub block_prefix: u8,
    /// With none, it serves every zone.
    pub zone: Option<String>,
    pub tags: BTreeMap<String, String>,
}

/// A subnet or a security group must meet all of one term. The value `*`, or none, stands for any.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Term {
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub tags: BTreeMap<String, String>,
}

/// What a node reports about itself when it enrols.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationRequest {
    pub zone: Option<String>,
    pub capacity: Capacity,
    pub pool: Option<Pool>,
}

/// A pool in the hub's configuration. It overrides what the nodes report.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubPool {
    pub name: String,
    pub limits: Limits,
    /// IDs. No node outside the pools that list a subnet gets it.
    pub subnets: Vec<String>,
    /// Groups and role ARNs. With none, any node may join.
    pub allow: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
    Gte,
    Lte,
}

impl Operator {
    pub const NAMES: [&str; 8] =
        ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt", "Gte", "Lte"];
}

pub fn is_name(text: &str) -> bool {
    text.len() <= 63 && is_dns_name(text)
}

/// Karpenter stops provisioning for the whole cluster while any Node has its pool label and no
/// instance type. An empty type counts as none.
pub(crate) fn ensure_instance_type(labels: &mut BTreeMap<String, String>) {
    if labels.contains_key(LABEL) && labels.get(INSTANCE_TYPE_LABEL).is_none_or(String::is_empty) {
        labels.insert(INSTANCE_TYPE_LABEL.into(), "hybrid".into());
    }
}

/// A Kubernetes quantity.
pub fn quantity(text: &str) -> Option<f64> {
    let powers = ["k", "M", "G", "T", "P", "E"].into_iter().zip(1..).flat_map(|(letter, power)| {
        let binary = format!("{}i", letter.to_uppercase());
        [(letter.to_owned(), 1000f64.powi(power)), (binary, 1024f64.powi(power))]
    });
    let mut units = powers.chain([("m".into(), 0.001), (String::new(), 1.0)]);
    let amount =
        units.find_map(|(unit, size)| Some(text.strip_suffix(&unit)?.parse::<f64>().ok()? * size));
    amount.filter(|amount| amount.is_finite() && *amount >= 0.0)
}

pub(crate) const SIZE_LABELS: [&str; 2] = ["instance-cpu", "instance-memory"];
pub(crate) const EC2_DOMAINS: [&str; 2] = ["eks.amazonaws.com", "karpenter.k8s.aws"];

impl Requirement {
    /// What the values should have been, if they do not fit the operator.
    pub(crate) fn wants(&self) -> Option<&'static str> {
        match (self.operator, &self.values[..]) {
            (Operator::In | Operator::NotIn, []) => Some("values"),
            (Operator::In | Operator::NotIn, _) => None,
            (Operator::Exists | Operator::DoesNotExist, []) => None,
            (Operator::Exists | Operator::DoesNotExist, _) => Some("no values"),
            (_, [bound]) if bound.parse::<i64>().is_ok() => None,
            _ => Some("one whole number"),
        }
    }

    pub(crate) fn is_only_for_ec2(&self) -> bool {
        match self.key.split_once('/').unwrap_or_default() {
            (domain, name) if EC2_DOMAINS.contains(&domain) => !SIZE_LABELS.contains(&name),
            ("topology.k8s.aws", _) | ("karpenter.sh", "capacity-type") => true,
            ("node.kubernetes.io" | "beta.kubernetes.io", name) => name == "instance-type",
            _ => false,
        }
    }

    pub(crate) fn holds(&self, value: Option<&String>) -> bool {
        let number = |text: Option<&String>| text?.parse::<i64>().ok();
        let order =
            number(value).zip(number(self.values.first())).map(|(has, bound)| has.cmp(&bound));
        let is_listed = value.is_some_and(|value| self.values.contains(value));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => order.is_some_and(|order| order.is_gt()),
            Operator::Lt => order.is_some_and(|order| order.is_lt()),
            Operator::Gte => order.is_some_and(|order| order.is_ge()),
            Operator::Lte => order.is_some_and(|order| order.is_le()),
        }
    }
}

impl AllocationRequest {
    pub fn pool_name(&self) -> Option<&str> {
        self.pool.as_ref().map(|pool| pool.name.as_str())
    }

    pub fn hub_pool<'a>(&self, pools: &'a [HubPool]) -> Option<&'a HubPool> {
        pools.iter().find(|pool| Some(&*pool.name) == self.pool_name())
    }

    pub fn limits(&self, pools: &[HubPool]) -> Limits {
        let own = self.pool.as_ref().map(|pool| pool.limits).unwrap_or_default();
        let hubs = self.hub_pool(pools).map(|pool| pool.limits).unwrap_or_default();
        Limits {
            cpu_millis: hubs.cpu_millis.or(own.cpu_millis),
            memory_bytes: hubs.memory_bytes.or(own.memory_bytes),
        }
    }

    /// Those of `all` that the node may be allocated from, in order. `terms` picks its selector for them.
    pub fn subnets(
        &self,
        all: &[Subnet],
        pools: &[HubPool],
        terms: fn(&Pool) -> &[Term],
    ) -> Vec<Subnet> {
        let lists = |pool: &HubPool, subnet: &Subnet| pool.subnets.contains(&subnet.id);
        let own = self.hub_pool(pools).filter(|pool| all.iter().any(|subnet| lists(pool, subnet)));
        let terms = self.pool.as_ref().map_or(&[][..], terms);
        let is_chosen = |subnet: &&Subnet| match own {
            Some(pool) => lists(pool, subnet),
            None if pools.iter().any(|pool| lists(pool, subnet)) => false,
            None => {
                terms.is_empty()
                    || terms.iter().any(|term| term.matches(&subnet.id, None, &subnet.tags))
            }
        };
        let is_in_zone = |subnet: &&Subnet| subnet.zone.is_none() || subnet.zone == self.zone;
        all.iter().filter(is_chosen).filter(is_in_zone).cloned().collect()
    }
}

impl Term {
    pub fn matches(&self, id: &str, name: Option<&str>, tags: &BTreeMap<String, String>) -> bool {
        let has = |(key, wanted): (&String, &String)| {
            tags.get(key).is_some_and(|value| ["*", "", value].contains(&wanted.as_str()))
        };
        self.id.as_ref().is_none_or(|wanted| wanted == id)
            && (self.name.is_none() || self.name.as_deref() == name)
            && self.tags.iter().all(has)
    }
}

impl Limits {
    /// Says which limit `more` would exceed, on top of what is `used`.
    pub fn exceeded_by(&self, used: &[Capacity], more: Capacity) -> Option<String> {
        let check = |limit: Option<u64>, of: fn(&Capacity) -> u64, size: f64, unit: &str| {
            let used = used.iter().map(of).fold(0, u64::saturating_add);
            let limit = limit.filter(|&limit| used.saturating_add(of(&more)) > limit)?;
            let [limit, used, more] =
                [limit, used, of(&more)].map(|amount| (amount as f64 / size * 10.0).round() / 10.0);
            Some(format!("its limit is {limit} {unit}, its nodes have {used}, and this one {more}"))
        };
        check(self.cpu_millis, |node| node.cpu_millis, 1000.0, "CPUs").or_else(|| {
            check(self.memory_bytes, |node| node.memory_bytes, f64::from(1 << 30), "GiB of memory")
        })
    }
}
