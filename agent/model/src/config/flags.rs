//! kubelet's flags. nodeadm joins the list with spaces and lets systemd split it again, so an item
//! may hold two flags, half of one, a quoted value, or a list with quoted parts. Those forms mean the
//! same here, and everything else in a value stays text.

use std::fmt;

use super::labels::{Taint, labels_of_flag};
use super::reader::Field;
use crate::diagnostic::FieldError;

/// Flags whose values are lists of names, numbers and addresses, where a quote is never text.
const LISTS: [&str; 14] = [
    "allowed-unsafe-sysctls",
    "cluster-dns",
    "enforce-node-allocatable",
    "eviction-hard",
    "eviction-minimum-reclaim",
    "eviction-soft",
    "eviction-soft-grace-period",
    "feature-gates",
    "kube-reserved",
    "node-ip",
    "node-labels",
    "register-with-taints",
    "system-reserved",
    "tls-cipher-suites",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Flag {
    /// Without its dashes.
    pub name: String,
    pub value: Option<String>,
}

impl Flag {
    pub(crate) fn new(name: &str, value: impl Into<String>) -> Self {
        Self { name: name.to_owned(), value: Some(value.into()) }
    }
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--{}", self.name)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

pub fn read(field: &Field<'_>) -> Vec<Flag> {
    let mut flags: Vec<(Flag, Field<'_>)> = Vec::new();
    for item in field.items() {
        let Some(text) = item.text().map(str::trim).filter(|text| !text.is_empty()) else {
            continue;
        };
        if text.contains(|c: char| c.is_control() || is_noncharacter(c)) {
            item.report(FieldError::new(
                "holds a line break or control character",
                "Keep it on one line.",
            ));
            continue;
        }
        match flags.last_mut() {
            Some((last, _)) if last.value.is_none() && !text.starts_with('-') => {
                last.value = Some(value_of(&last.name, text));
            }
            _ => {
                let parsed = pieces(text).into_iter().filter_map(|piece| item.accept(parse(piece)));
                flags.extend(parsed.map(|flag| (flag, item.clone())));
            }
        }
    }
    flags.into_iter().filter_map(|(flag, item)| item.accept(check(&flag)).map(|()| flag)).collect()
}

/// systemd refuses an environment file that holds one of these.
fn is_noncharacter(c: char) -> bool {
    matches!(c, '\u{fdd0}'..='\u{fdef}' | '\u{feff}') || u32::from(c) & 0xfffe == 0xfffe
}

/// Cuts before each ` --` that is not within quotes.
fn pieces(text: &str) -> Vec<&str> {
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut quote = None;
    for (at, c) in text.char_indices() {
        match (quote, c) {
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (None, ' ') if text[at..].starts_with(" --") => {
                pieces.push(text[start..at].trim_end());
                start = at + 1;
            }
            _ => {}
        }
    }
    pieces.push(&text[start..]);
    pieces
}

fn parse(text: &str) -> Result<Flag, FieldError> {
    let (name, value) = match text.split_once(['=', ' ']) {
        Some((name, value)) => (name, Some(value.trim_start())),
        None => (text, None),
    };
    // kubelet reads `_` in a flag's name as `-`.
    let bare = name.trim_start_matches('-').replace('_', "-");
    let valid = name.starts_with('-')
        && !bare.is_empty()
        && bare.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    if !valid {
        return Err(FieldError::new("is not a flag", "Write it as --name=value."));
    }
    Ok(Flag { value: value.map(|value| value_of(&bare, value)), name: bare })
}

fn value_of(flag: &str, written: &str) -> String {
    if LISTS.contains(&flag) {
        without_paired_quotes(written)
    } else {
        unquoted(written).to_owned()
    }
}

/// A quote that is never closed stays, and so is reported.
fn without_paired_quotes(list: &str) -> String {
    let mut plain = String::new();
    let mut rest = list;
    while let Some(start) = rest.find(['"', '\'']) {
        let quote = &rest[start..=start];
        let Some((inside, after)) = rest[start + 1..].split_once(quote) else { break };
        plain.extend([&rest[..start], inside]);
        rest = after;
    }
    plain + rest
}

fn unquoted(value: &str) -> &str {
    let within =
        |quote| value.strip_prefix(quote)?.strip_suffix(quote).filter(|v| !v.contains(quote));
    within('"').or_else(|| within('\'')).unwrap_or(value)
}

fn check(flag: &Flag) -> Result<(), FieldError> {
    let value = flag.value.as_deref().unwrap_or_default();
    let mut parts = value.split(',').map(str::trim).filter(|part| !part.is_empty());
    match flag.name.as_str() {
        "hostname-override" => Err(FieldError::new(
            "--hostname-override is not allowed, because the node's name is its AWS identity",
            "Remove it.",
        )),
        "node-labels" => labels_of_flag(value).map(drop),
        "register-with-taints" => parts.try_for_each(|taint| Taint::parse(taint).map(drop)),
        "node-ip" => parts.try_for_each(|address| match address.parse::<std::net::IpAddr>() {
            Ok(_) => Ok(()),
            Err(_) => Err(FieldError::new(
                format!("{address:?} is not an IP address"),
                "Correct --node-ip.",
            )),
        }),
        _ => Ok(()),
    }
}
