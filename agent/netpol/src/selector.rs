//! Which pods a policy means.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};

use crate::pod::{Labels, PortName};

/// A label selector, in a form that can be a key.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Requirements(Vec<Expression>);

impl Requirements {
    /// A missing selector matches everything. `None` if it has an operator that we do not know.
    pub fn of(selector: Option<&LabelSelector>) -> Option<Self> {
        let selector = Selector::try_from(selector.cloned().unwrap_or_default()).ok()?;
        Some(Self(selector.into_iter().collect()))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Namespaces {
    All,
    Named(String),
    Matching(Requirements),
}

impl Namespaces {
    /// `labels` is `None` for a namespace that has not been seen yet. Taking that for one without
    /// labels would let it pass a `NotIn`.
    pub fn contains(&self, name: &str, labels: Option<&Labels>) -> bool {
        match self {
            Self::All => true,
            Self::Named(own) => own == name,
            Self::Matching(selector) => labels.is_some_and(|labels| selector.matches(labels)),
        }
    }
}

/// The peers of a rule. All rules with the same selector share one set of addresses.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerSelector {
    pub namespaces: Namespaces,
    pub pods: Requirements,
    /// With this, the set holds each pod's address together with its number for that port.
    pub port: Option<PortName>,
}

impl PeerSelector {
    pub fn every_pod() -> Self {
        Self { namespaces: Namespaces::All, pods: Requirements::default(), port: None }
    }

    pub fn matches(
        &self,
        namespace: &str,
        namespace_labels: Option<&Labels>,
        labels: &Labels,
    ) -> bool {
        self.namespaces.contains(namespace, namespace_labels) && self.pods.matches(labels)
    }
}
