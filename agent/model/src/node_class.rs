//! The fields of a pool and its class that ask something of the node, beyond labels and subnets.

use std::collections::{BTreeMap, BTreeSet};

use crate::pool::Term;
use crate::tunnel::Snat;
use crate::{Problem, Result};

pub const NODE_GROUPS: &str = "securityGroupSelectorTerms";
pub const POD_GROUPS: &str = "podSecurityGroupSelectorTerms";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClassField {
    DefaultDeny,
    EventLogs,
    Snat(Snat),
    /// In bytes.
    DiskSize(u64),
    NodeGroups(Vec<Term>),
    PodGroups(Vec<Term>),
    /// With the reason why it cannot be honoured on any node.
    Unusable(String),
}

/// What a node has to honour a field with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeNetwork {
    Routed,
    OverlayWithOtherCni,
    Builtin,
}

/// By name, such as `ephemeralStorage.size`. A field that is known to be harmless is not among them.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClassFields(pub BTreeMap<String, ClassField>);

impl ClassField {
    fn obstacle(&self, network: NodeNetwork) -> Option<&str> {
        match self {
            Self::Unusable(reason) => Some(reason),
            // Neither protects anything.
            Self::DiskSize(_) | Self::Snat(Snat::Random) => None,
            Self::NodeGroups(_) if network == NodeNetwork::Routed => Some("it needs the overlay"),
            Self::NodeGroups(_) => None,
            _ if network == NodeNetwork::Builtin => None,
            _ => Some("it needs the built-in pod network"),
        }
    }
}

impl ClassFields {
    /// A name also stands for the fields below it.
    #[must_use]
    pub fn without(mut self, ignored: &BTreeSet<String>) -> Self {
        let is_ignored = |name: &str| {
            let parent = name.split('.').next().unwrap_or(name);
            ignored
                .iter()
                .any(|listed| [name, parent].iter().any(|own| own.eq_ignore_ascii_case(listed)))
        };
        self.0.retain(|name, _| !is_ignored(name));
        self
    }

    /// Each field that such a node cannot honour, with the reason.
    pub fn unhonoured(&self, network: NodeNetwork) -> Vec<(&str, &str)> {
        let each = self.0.iter();
        each.filter_map(|(name, field)| Some((name.as_str(), field.obstacle(network)?))).collect()
    }

    pub fn check_honoured(&self, network: NodeNetwork) -> Result<()> {
        let unhonoured = self.unhonoured(network);
        if unhonoured.is_empty() {
            return Ok(());
        }
        let causes = Vec::from_iter(unhonoured.iter().map(|(name, why)| format!("{name}: {why}")));
        let names = Vec::from_iter(unhonoured.iter().map(|(name, _)| *name));
        Err(Problem::new(
            "this node cannot honour all that its pool and class ask for",
            causes.join("\n"),
            format!(
                "Correct or remove them. To go without them, add {} to spec.ignoreFields.",
                names.join(", ")
            ),
        ))
    }

    /// The names of those that only a hub which sends rules can honour.
    pub fn needing_hub(&self) -> Vec<&str> {
        let needs = |field: &ClassField| {
            matches!(
                field,
                ClassField::DefaultDeny | ClassField::NodeGroups(_) | ClassField::PodGroups(_)
            )
        };
        self.0.iter().filter(|(_, field)| needs(field)).map(|(name, _)| name.as_str()).collect()
    }

    pub fn has(&self, field: &ClassField) -> bool {
        self.0.values().any(|own| own == field)
    }

    pub fn snat(&self) -> Snat {
        let stated = [Snat::Random, Snat::Disabled].into_iter();
        stated.into_iter().find(|&snat| self.has(&ClassField::Snat(snat))).unwrap_or_default()
    }

    /// The terms of [`NODE_GROUPS`] or [`POD_GROUPS`].
    pub fn terms(&self, selector: &str) -> Vec<Term> {
        match self.0.get(selector) {
            Some(ClassField::NodeGroups(terms) | ClassField::PodGroups(terms)) => terms.clone(),
            _ => Vec::new(),
        }
    }

    /// `size_of` gives the size of the file system that holds, or will hold, a directory.
    pub fn check_disk_size(
        &self,
        directories: &[String],
        size_of: impl Fn(&str) -> Option<u64>,
    ) -> Result<()> {
        let gibibytes = |bytes: u64| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
        for (name, field) in &self.0 {
            let &ClassField::DiskSize(wanted) = field else { continue };
            for directory in directories {
                if let Some(size) = size_of(directory).filter(|&size| size < wanted) {
                    return Err(Problem::new(
                        "this machine's disk is smaller than its class asks for",
                        format!(
                            "{name} is {}, and the file system of {directory} has {}",
                            gibibytes(wanted),
                            gibibytes(size)
                        ),
                        format!(
                            "Mount a larger one there, lower the size, or add {name} to spec.ignoreFields."
                        ),
                    ));
                }
            }
        }
        Ok(())
    }
}
