//! Karpenter's `NodePool` and its node class beside a `NodeConfig`, and a hub's `pools`.

use std::collections::BTreeSet;

use super::class_fields::SortedFields;
use super::reader::{Field, Notes, Section};
use super::values::{one_of, terms};
use super::yaml::Node;
use super::{Config, Taint, labels, node};
use crate::diagnostic::{self, FieldError};
use crate::pool::{self, HubPool, Limits, Operator, Pool, Requirement, Subnet, Term};

/// A kind of document that a `NodePool` can refer to.
struct ClassKind {
    kind: &'static str,
    api_version: &'static str,
    /// The label that names the class on a Node.
    label: &'static str,
}

const AUTO_MODE_CLASS: ClassKind = ClassKind {
    kind: "NodeClass",
    api_version: "eks.amazonaws.com/v1",
    label: "eks.amazonaws.com/nodeclass",
};
const EC2_CLASS: ClassKind = ClassKind {
    kind: "EC2NodeClass",
    api_version: "karpenter.k8s.aws/v1",
    label: "karpenter.k8s.aws/ec2nodeclass",
};
pub const KINDS: [&str; 3] = ["NodePool", AUTO_MODE_CLASS.kind, EC2_CLASS.kind];
/// Clusters come with a class of this name, so it need not be in the file.
const DEFAULT_CLASS: &str = "default";
const SELECTORS: [&str; 2] = ["subnetSelectorTerms", "podSubnetSelectorTerms"];

fn kind(document: &Node) -> &str {
    document.get("kind").and_then(Node::text).unwrap_or_default()
}

fn name(document: &Node) -> &str {
    document.get("metadata").and_then(|metadata| metadata.get("name")?.text()).unwrap_or_default()
}

pub fn is_pool_document(document: &Node) -> bool {
    KINDS.contains(&kind(document))
}

/// Folds the node's pool into `config`, whether a document describes it or only a label names it.
pub fn read(
    documents: &[Node],
    notes: &Notes,
    mut config: Option<&mut Config>,
    ignored: &BTreeSet<String>,
) {
    read_documents(documents, notes, config.as_deref_mut(), ignored);
    if let Some(config) = config {
        pool::ensure_instance_type(&mut config.labels);
    }
}

/// The configuration's own labels and taints win.
fn read_documents(
    documents: &[Node],
    notes: &Notes,
    config: Option<&mut Config>,
    ignored: &BTreeSet<String>,
) {
    let pools: Vec<_> = documents.iter().filter(|document| kind(document) == "NodePool").collect();
    if pools.is_empty() {
        return documents.iter().for_each(|class| report_unused_class(class, notes));
    }
    let named = config.as_ref().and_then(|config| config.labels.get(pool::LABEL).cloned());
    let chosen = match (&pools[..], &named) {
        ([only], None) => Some(only),
        (all, named) => all.iter().find(|pool| Some(name(pool)) == named.as_deref()),
    };
    let Some(document) = chosen else {
        let names: Vec<_> = pools.iter().map(|pool| name(pool)).collect();
        let error = FieldError::new(
            format!("the node is in none of the pools {}", diagnostic::listed(&names)),
            format!("Name its pool with --label {}=NAME, or under spec.node.labels.", pool::LABEL),
        );
        if config.is_some() {
            Field::root(pools[0], notes).report(error);
        }
        return;
    };

    let root = Field::root(document, notes);
    let mut others = Vec::new();
    let mut unused = Vec::new();
    let (pool_name, spec) = header(&root, "karpenter.sh/v1");
    let spec = spec.part_of_section(&["template", "limits"], &mut others);
    let template = spec.get("template").section(&["metadata", "spec"]);
    let metadata = template.get("metadata").part_of_section(&["labels"], &mut others);
    let keys = ["nodeClassRef", "requirements", "taints", "startupTaints"];
    let template = template.get("spec").part_of_section(&keys, &mut others);
    let taints_at = |key| template.get(key).items().iter().filter_map(node::taint).collect();
    let taints: Vec<_> = taints_at("taints");
    let startup_taints = taints_at("startupTaints");
    let requirements = template.get("requirements").items();
    let mut pool = Pool {
        requirements: requirements
            .iter()
            .filter_map(|item| requirement(item, &mut others))
            .collect(),
        limits: limits(&spec.get("limits").part_of_section(&["cpu", "memory"], &mut unused)),
        name: pool_name.unwrap_or_default(),
        ..Pool::default()
    };
    let mut labels = node::labels(&metadata.get("labels"));
    labels.insert(pool::LABEL.into(), pool.name.clone());

    let reference = template.get("nodeClassRef").section(&["group", "kind", "name"]);
    let Class { selectors, label, mut rest } =
        referenced_class(&reference, documents, notes).unwrap_or_default();
    [pool.node_subnets, pool.pod_subnets] = selectors;
    labels.extend(label);
    others.iter().for_each(|name| rest.add_name(name));
    unused.append(&mut rest.harmless);

    let Some(config) = config else { return };
    config.class_fields = rest.fields.without(ignored);
    labels.append(&mut config.labels);
    let is_irrelevant =
        |rule: &mut Requirement| rule.is_only_for_ec2() && !labels.contains_key(&rule.key);
    unused.extend(pool.requirements.extract_if(.., is_irrelevant).map(|rule| rule.key));
    if config.hubs.is_empty() {
        let given = [
            (pool.limits != Limits::default(), "limits"),
            (!pool.node_subnets.is_empty(), SELECTORS[0]),
            (!pool.pod_subnets.is_empty(), SELECTORS[1]),
        ];
        for (is_given, key) in given {
            if is_given {
                unused.push(format!("{key} (no overlay)"));
            }
        }
    }
    unused.sort();
    unused.dedup();
    if !unused.is_empty() {
        let cause =
            format!("not applied from the pool {}: {}", pool.name, diagnostic::listed(&unused));
        root.warn(FieldError::new(cause, "They can stay."));
    }
    let added = Vec::from_iter(Taint::not_among(&taints, &config.taints).cloned());
    config.taints.extend(added);
    config.labels = labels;
    config.startup_taints = startup_taints;
    config.pool = Some(pool);
}

/// What a node class gives a node.
#[derive(Default)]
struct Class {
    /// In the order of [`SELECTORS`].
    selectors: [Vec<Term>; 2],
    label: Option<(String, String)>,
    rest: SortedFields,
}

/// An `EC2NodeClass` may be in the file only for Karpenter's sake.
fn report_unused_class(class: &Node, notes: &Notes) {
    let error =
        FieldError::new(format!("no NodePool refers to this {}", kind(class)), "Add the NodePool.");
    let root = Field::root(class, notes);
    if kind(class) == EC2_CLASS.kind { root.warn(error) } else { root.report(error) }
}

fn referenced_class(reference: &Section<'_>, documents: &[Node], notes: &Notes) -> Option<Class> {
    let wanted = reference.get("name").text()?;
    let stated_kind = reference.get("kind").node().and_then(Node::text);
    let mut kinds = [AUTO_MODE_CLASS, EC2_CLASS];
    kinds.sort_by_key(|class| Some(class.kind) != stated_kind);
    for class in &kinds {
        let is_wanted = |document: &&Node| kind(document) == class.kind && name(document) == wanted;
        let Some(document) = documents.iter().find(is_wanted) else { continue };
        if class.kind == EC2_CLASS.kind && wanted == DEFAULT_CLASS {
            return Some(read_optional_class(document, class, notes));
        }
        return Some(read_class(document, class, notes));
    }
    if wanted != DEFAULT_CLASS {
        let cause = format!("the {} {wanted:?} is not in this file", kinds[0].kind);
        reference.get("name").report(FieldError::new(cause, "Add it after a line of ---."));
    }
    None
}

fn read_class(document: &Node, class: &ClassKind, notes: &Notes) -> Class {
    let (name, spec) = header(&Field::root(document, notes), class.api_version);
    let mut others = Vec::new();
    let spec = spec.part_of_section(&SELECTORS, &mut others);
    let mut rest = SortedFields::default();
    let mut seen = BTreeSet::new();
    for name in others.iter().filter(|name| seen.insert(name.to_ascii_lowercase())) {
        spec.get(name).node().into_iter().for_each(|value| rest.add(name, value));
    }
    Class {
        selectors: SELECTORS.map(|key| terms(&spec.get(key), &["id", "tags"])),
        label: name.map(|name| (class.label.to_owned(), name)),
        rest,
    }
}

/// Joined nodes have saved files in which nothing has checked this class, and those must stay valid.
/// So one with errors is left out, with a warning for each.
fn read_optional_class(document: &Node, class: &ClassKind, notes: &Notes) -> Class {
    let own_notes = Notes::default();
    let read = read_class(document, class, &own_notes);
    let errors = own_notes.errors.take();
    if errors.is_empty() {
        return read;
    }
    for mut error in errors {
        error.cause = format!("{}, so the {} is not applied", error.cause, class.kind);
        notes.warnings.borrow_mut().push(error);
    }
    let mut left_out = Class::default();
    left_out.rest.add_unusable("nodeClassRef", format!("its {} has mistakes", class.kind));
    left_out
}

/// The name and the `spec`.
fn header<'a>(root: &Field<'a>, version: &str) -> (Option<String>, Field<'a>) {
    let top = root.section(&["apiVersion", "kind", "metadata", "spec", "status"]);
    top.get("apiVersion").required(&format!("Use {version}."), one_of(&[version]));
    let metadata = top.get("metadata").part_of_section(&["name"], &mut Vec::new());
    (metadata.get("name").required("Name it.", pool_name), top.get("spec"))
}

/// It becomes a label's value and an object's name.
fn pool_name(text: &str) -> Result<String, FieldError> {
    if !pool::is_name(text) {
        let fix = "Use up to 63 lower-case letters, digits, hyphens and dots.";
        return Err(FieldError::new(format!("{text:?} is not a valid name"), fix));
    }
    Ok(text.to_owned())
}

fn requirement(field: &Field<'_>, unused: &mut Vec<String>) -> Option<Requirement> {
    let section = field.part_of_section(&["key", "operator", "values"], unused);
    let key = section.get("key").required("Name a label.", |key| Ok(key.to_owned()));
    let operator =
        section.get("operator").required("Use an operator such as In.", one_of(&Operator::NAMES));
    let operator: Operator = serde_json::from_value(operator?.into()).ok()?;
    let items = section.get("values").items();
    let values = items.iter().filter_map(|item| item.accept(labels::check_value(item.literal()?)));
    let requirement = Requirement { key: key?, operator, values: values.collect() };
    let Some(wanted) = requirement.wants() else { return Some(requirement) };
    section
        .get("values")
        .report(FieldError::new(format!("{operator:?} takes {wanted}"), "Correct them."));
    None
}

fn limits(section: &Section<'_>) -> Limits {
    let amount = |key, scale: f64| {
        section.get(key).optional(|text| {
            let amount = pool::quantity(text).map(|amount| (amount * scale).round() as u64);
            let fix = "Write it like 64, 500m or 1000Gi.";
            amount.ok_or_else(|| FieldError::new(format!("{text:?} is not a quantity"), fix))
        })
    };
    Limits { cpu_millis: amount("cpu", 1000.0), memory_bytes: amount("memory", 1.0) }
}

pub fn read_hub_pools(field: &Field<'_>, subnets: &[Subnet]) -> Vec<HubPool> {
    let subnet_ids = BTreeSet::from_iter(subnets.iter().map(|subnet| subnet.id.as_str()));
    let mut names = BTreeSet::new();
    let mut pools = Vec::new();
    for item in field.items() {
        let section = item.section(&["name", "limits", "subnets", "allow"]);
        let name = section.get("name").required("Name the pool.", pool_name).unwrap_or_default();
        if !names.insert(name.clone()) {
            item.report(FieldError::new(
                format!("is a second pool {name}"),
                "Keep one of the two.",
            ));
        }
        let known = |id: &str| {
            if !subnet_ids.contains(id) {
                let cause = format!("no subnet has the ID {id:?}");
                return Err(FieldError::new(cause, "Give one from spec.subnets."));
            }
            Ok(id.to_owned())
        };
        let ids = section.get("subnets").items();
        let allowed = section.get("allow").items();
        let principal = |item: &Field<'_>| {
            item.required("Give a group or a role's ARN.", |text| Ok(text.to_owned()))
        };
        pools.push(HubPool {
            name,
            limits: limits(&section.get("limits").section(&["cpu", "memory"])),
            subnets: ids.iter().filter_map(|item| item.required("Give an ID.", known)).collect(),
            allow: allowed.iter().filter_map(principal).collect(),
        });
    }
    pools
}
