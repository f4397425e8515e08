//! Parsers for the values that several blocks have.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;

use super::reader::{Field, Section};
use super::yaml::Value;
use super::{Credential, placeholders};
use crate::diagnostic::FieldError;
use crate::names::is_dns_name;
use crate::pool::Term;
use crate::{Secret, partition};

const REGION_FIX: &str = "Set it to the cluster's AWS region, such as us-west-2.";

pub fn one_of<'a>(allowed: &'a [&str]) -> impl Fn(&str) -> Result<String, FieldError> + 'a {
    move |text| {
        if allowed.contains(&text) {
            return Ok(text.to_owned());
        }
        let fix = match allowed {
            [only] => format!("Use {only}."),
            _ => format!("Use one of {}.", allowed.join(", ")),
        };
        Err(FieldError::new(format!("{text:?} is not known"), fix))
    }
}

/// A single value stands for a list of one. An empty list would read as none and act as all.
pub fn one_or_more<T>(
    field: &Field<'_>,
    fix: &str,
    parse: fn(&str) -> Result<T, FieldError>,
) -> Vec<T> {
    match field.node().map(|node| &node.value) {
        None => Vec::new(),
        Some(Value::List(items)) if items.is_empty() => {
            field.report(FieldError::new("is an empty list", "Fill it, or remove the rule."));
            Vec::new()
        }
        Some(Value::List(_)) => {
            field.items().iter().filter_map(|item| item.required(fix, parse)).collect()
        }
        Some(_) => Vec::from_iter(field.required(fix, parse)),
    }
}

pub fn absolute_path(text: &str) -> Result<String, FieldError> {
    if !text.starts_with('/') || text.contains(char::is_control) {
        let cause = format!("{text:?} is not an absolute path");
        return Err(FieldError::new(cause, "Give the file's path on the node."));
    }
    Ok(text.to_owned())
}

/// The path of a file with credentials. The error never quotes the text, which may be the secret
/// itself. It must be absolute because services read the file later, from another directory.
pub fn credential_path(text: &str) -> Result<String, FieldError> {
    if !text.starts_with('/') || text.ends_with('/') || text.contains(char::is_control) {
        let fix = "Give the whole path, starting with /.";
        return Err(FieldError::new("is not the absolute path of a file", fix));
    }
    Ok(text.to_owned())
}

/// A secret under `key`, or the path of its file under `key` with `File` added.
pub fn credential(
    section: &Section<'_>,
    key: &str,
    fix: &str,
    parse: fn(&str) -> Result<Secret, FieldError>,
) -> Option<Credential> {
    let given = section.get(key);
    let file = section.get(&format!("{key}File"));
    match (given.node(), file.node()) {
        (Some(_), Some(_)) => {
            file.report(FieldError::new(format!("is given beside {key}"), "Keep one of the two."));
            None
        }
        (None, Some(_)) => file.required("Give a path.", credential_path).map(Credential::File),
        (_, None) => given.required(fix, parse).map(Credential::Given),
    }
}

pub fn node_name(text: &str) -> Result<String, FieldError> {
    if text.len() > 64 || !is_dns_name(text) {
        let fix = "Use up to 64 lower-case letters, digits, hyphens and dots.";
        return Err(FieldError::new(format!("{text:?} cannot name a node"), fix));
    }
    Ok(text.to_owned())
}

/// An EKS cluster's name and region.
pub fn name_and_region(cluster: &Section<'_>) -> Option<(String, String)> {
    let name = cluster.get("name").required("Set it to the EKS cluster's name.", cluster_name);
    name.zip(cluster.get("region").required(REGION_FIX, region))
}

fn cluster_name(text: &str) -> Result<String, FieldError> {
    if !crate::names::is_cluster_name(text) {
        let fix = "Use up to 100 letters, digits, hyphens and underscores: the name, not the ARN.";
        return Err(FieldError::new(format!("{text:?} is not an EKS cluster name"), fix));
    }
    Ok(text.to_owned())
}

fn region(text: &str) -> Result<String, FieldError> {
    if !partition::is_region(text) {
        return Err(FieldError::new(format!("{text:?} is not an AWS region"), REGION_FIX));
    }
    Ok(text.to_owned())
}

pub const CIDR_FIX: &str = "Give an IPv4 network, such as 10.200.0.0/16.";

pub fn cidr(text: &str) -> Result<Ipv4Net, FieldError> {
    match text.parse::<Ipv4Net>() {
        Ok(network) if network == network.trunc() => Ok(network),
        Ok(network) => Err(FieldError::new(
            format!("{text} has host bits set"),
            format!("Write {}.", network.trunc()),
        )),
        Err(_) => Err(FieldError::new(format!("{text:?} is not an IPv4 CIDR"), CIDR_FIX)),
    }
}

pub fn tags(field: &Field<'_>) -> BTreeMap<String, String> {
    let tag = |(key, value): (&str, Field<'_>)| {
        Some((key.to_owned(), value.accept(placeholders::check(value.literal()?))?.to_owned()))
    };
    field.entries().into_iter().filter_map(tag).collect()
}

/// A selector, whose terms may have these `keys`.
pub fn terms(field: &Field<'_>, keys: &[&'static str]) -> Vec<Term> {
    let term = |item: &Field<'_>| {
        let section = item.section(keys);
        if keys.iter().all(|key| section.get(key).node().is_none()) {
            let fix = format!("Give {}.", keys.join(" or "));
            section.report_none_of(keys, FieldError::new("is empty", fix));
        }
        let text = |key| section.get(key).optional(|text| Ok(text.to_owned()));
        Term { id: text("id"), name: text("name"), tags: tags(&section.get("tags")) }
    };
    field.items().iter().map(term).collect()
}
