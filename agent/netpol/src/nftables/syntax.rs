//! Pieces of nft's language.

use std::fmt::Display;
use std::ops::RangeInclusive;

use model::paths::POLICY_TABLE as TABLE;

use crate::rules::GroupMember;

/// Adding it first lets the deletion succeed where it is missing.
pub fn replace_table(family: &str, body: &str) -> String {
    let table = format!("table {family} {TABLE}");
    format!("add {table}\ndelete {table}\n{table} {{\n{body}}}\n")
}

pub fn chain(name: &str, rules: impl IntoIterator<Item = impl Display>) -> String {
    let lines = String::from_iter(rules.into_iter().map(|rule| format!("    {rule}\n")));
    format!("  chain {name} {{\n{lines}  }}\n")
}

/// What no rule drops goes on to other people's chains.
pub fn base_chain(
    name: &str,
    hook: &str,
    priority: i32,
    rules: impl IntoIterator<Item = String>,
) -> String {
    let header = format!("type filter hook {hook} priority {priority}; policy accept;");
    chain(name, [header].into_iter().chain(rules))
}

/// An anonymous set or verdict map. `None` for an empty one, which nft does not have.
pub fn braced(elements: impl IntoIterator<Item = String>) -> Option<String> {
    let elements = Vec::from_iter(elements);
    if elements.is_empty() { None } else { Some(format!("{{ {} }}", elements.join(", "))) }
}

pub fn ranges<T: Display + PartialEq>(ranges: &[RangeInclusive<T>]) -> Option<String> {
    let text = |range: &RangeInclusive<T>| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    match ranges {
        [only] => Some(text(only)),
        _ => braced(ranges.iter().map(text)),
    }
}

pub fn member(member: &GroupMember) -> String {
    match member {
        GroupMember(address, None) => address.to_string(),
        GroupMember(address, Some(port)) => format!("{address} . {port}"),
    }
}
