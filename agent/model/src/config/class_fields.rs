//! Sorts the remaining fields of a `NodePool` and its class into those that take effect, those that are
//! known to be harmless, and those that cannot be honoured.
//!
//! A mistake in one is no error of the file, since release 0.1 has saved files without reading these.

use super::reader::{Field, Notes};
use super::values::{one_of, terms};
use super::yaml::{Node, Value};
use crate::diagnostic::FieldError;
use crate::node_class::{ClassField, ClassFields, NODE_GROUPS, POD_GROUPS};
use crate::pool;
use crate::tunnel::Snat;

/// They tell Karpenter or EC2 how to make and replace instances, and protect nothing on a machine.
const HARMLESS: [&str; 24] = [
    "advancedNetworking.associatePublicIPAddress",
    "advancedNetworking.ipv4PrefixSize",
    "advancedNetworking.noProxy",
    "amiFamily",
    "amiSelectorTerms",
    "annotations",
    "associatePublicIPAddress",
    "capacityReservationSelectorTerms",
    "context",
    "detailedMonitoring",
    "disruption",
    "ephemeralStorage.iops",
    "ephemeralStorage.throughput",
    "expireAfter",
    "instanceProfile",
    "instanceStorePolicy",
    "ipPrefixCount",
    "minValues",
    "placementGroupSelector",
    "replicas",
    "role",
    "tags",
    "terminationGracePeriod",
    "weight",
];
/// With these values they ask for nothing.
const HARMLESS_VALUES: [(&str, &str); 2] =
    [("advancedSecurity.fips", "false"), ("advancedSecurity.kernelLockdown", "none")];
const BLOCKS: [&str; 3] = ["advancedNetworking", "advancedSecurity", "ephemeralStorage"];
const UNSUPPORTED: &str = "nodegraft cannot apply it, and does not know it to be harmless";

#[derive(Default)]
pub struct SortedFields {
    pub fields: ClassFields,
    pub harmless: Vec<String>,
}

impl SortedFields {
    /// For a field of the pool, none of which takes effect.
    pub fn add_name(&mut self, name: &str) {
        if HARMLESS.iter().any(|known| known.eq_ignore_ascii_case(name)) {
            self.harmless.push(name.to_owned());
        } else {
            self.add_unusable(name, UNSUPPORTED.into());
        }
    }

    pub fn add_unusable(&mut self, name: &str, reason: String) {
        self.fields.0.insert(name.to_owned(), ClassField::Unusable(reason));
    }

    /// For a field in the class's `spec`.
    pub fn add(&mut self, name: &str, value: &Node) {
        let is = |known: &str| known.eq_ignore_ascii_case(name);
        if value.is_null() {
            return;
        }
        if let (Some(block), Value::Map(pairs)) =
            (BLOCKS.into_iter().find(|block| is(block)), &value.value)
        {
            // A key is shown in messages, and so must look like one.
            let shown =
                |key: &str| String::from_iter(key.chars().take_while(char::is_ascii_alphanumeric));
            return pairs
                .iter()
                .for_each(|pair| self.add(&format!("{block}.{}", shown(&pair.key)), &pair.node));
        }
        let is_off =
            HARMLESS_VALUES.iter().any(|(known, off)| is(known) && value.text() == Some(off));
        let is_unencrypted_disk = is("blockDeviceMappings") && !asks_for_encryption(value);
        if is_unencrypted_disk || is_off {
            return self.harmless.push(name.to_owned());
        }
        let Some((name, read)) = READERS.into_iter().find(|(known, _)| is(known)) else {
            return self.add_name(name);
        };
        let notes = Notes::default();
        let field = read(&Field::root(value, &notes));
        match notes.errors.take().first() {
            Some(error) => {
                let fix = error.fix.trim_end_matches('.');
                self.add_unusable(name, format!("{} ({fix})", error.cause));
            }
            None => self.fields.0.extend(field.map(|field| (name.to_owned(), field))),
        }
    }
}

/// It gives `None` for a value that asks for nothing.
type ReadField = fn(&Field<'_>) -> Option<ClassField>;

const READERS: [(&str, ReadField); 6] = [
    ("networkPolicy", |field| {
        let policy = field.optional(one_of(&["DefaultAllow", "DefaultDeny"]))?;
        (policy == "DefaultDeny").then_some(ClassField::DefaultDeny)
    }),
    ("networkPolicyEventLogs", |field| {
        let logs = field.optional(one_of(&["Enabled", "Disabled"]))?;
        (logs == "Enabled").then_some(ClassField::EventLogs)
    }),
    ("snatPolicy", |field| {
        let policy = field.optional(one_of(&["Random", "Disabled"]))?;
        Some(ClassField::Snat(if policy == "Random" { Snat::Random } else { Snat::Disabled }))
    }),
    ("ephemeralStorage.size", |field| {
        let size = field.optional(|text| {
            let error =
                FieldError::new(format!("{text:?} is not a quantity"), "Write it like 80Gi.");
            pool::quantity(text).ok_or(error)
        })?;
        Some(ClassField::DiskSize(size as u64))
    }),
    (NODE_GROUPS, |field| group_terms(field).map(ClassField::NodeGroups)),
    (POD_GROUPS, |field| group_terms(field).map(ClassField::PodGroups)),
];

fn group_terms(field: &Field<'_>) -> Option<Vec<pool::Term>> {
    let terms = terms(field, &["id", "name", "tags"]);
    if terms.contains(&pool::Term::default()) {
        field.report(FieldError::new("a term would select every group", "Give id, name or tags."));
    }
    if terms.is_empty() { None } else { Some(terms) }
}

fn asks_for_encryption(mappings: &Node) -> bool {
    let Value::List(items) = &mappings.value else { return true };
    items.iter().any(|mapping| {
        mapping.at(&["ebs", "kmsKeyID"]).is_some()
            || mapping.at(&["ebs", "encrypted"]).is_some_and(|flag| flag.boolean() != Some(false))
    })
}
