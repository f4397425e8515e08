//! Walks a tree field by field, and collects errors instead of stopping at the first.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::placeholders;
use super::yaml::{Node, Pair, Value};
use crate::diagnostic::{Diagnostic, FieldError, MAX_SHOWN};

/// A key that differs from a known one by more edits than this is no misspelling of it.
const MAX_TYPOS: usize = 3;

#[derive(Default)]
pub struct Notes {
    pub errors: RefCell<Vec<Diagnostic>>,
    pub warnings: RefCell<Vec<Diagnostic>>,
    /// The line of each field that was looked at, for checks that come later.
    pub lines: RefCell<BTreeMap<String, usize>>,
}

/// Keeps one more than is shown, which tells that there are more.
fn note(list: &RefCell<Vec<Diagnostic>>, diagnostic: Diagnostic) {
    let mut list = list.borrow_mut();
    if list.len() <= MAX_SHOWN {
        list.push(diagnostic);
    }
}

/// A value with its path and line. A missing value has the line of its block.
#[derive(Clone)]
pub struct Field<'a> {
    notes: &'a Notes,
    path: String,
    line: usize,
    node: Option<&'a Node>,
    /// An error nearby already explains why the value is missing.
    suppress_missing: bool,
}

/// A map whose keys are known.
pub struct Section<'a> {
    field: Field<'a>,
    /// By their keys in lower case.
    pairs: BTreeMap<String, &'a Pair>,
    misspelt: BTreeSet<&'static str>,
}

impl<'a> Field<'a> {
    pub fn root(node: &'a Node, notes: &'a Notes) -> Self {
        Self {
            notes,
            path: String::new(),
            line: node.line,
            node: Some(node),
            suppress_missing: false,
        }
    }

    fn child(&self, path: String, line: usize, node: Option<&'a Node>) -> Self {
        Self { notes: self.notes, path, line, node, suppress_missing: self.suppress_missing }
    }

    fn below(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn report(&self, error: FieldError) {
        note(&self.notes.errors, error.at(self.line, &self.path));
    }

    /// Reports an error that is `lines` into a block of text.
    pub fn report_within(&self, lines: usize, error: FieldError) {
        let block = self.node.filter(|node| node.line > self.line);
        let line = block.map_or(self.line, |node| node.line + lines);
        note(&self.notes.errors, error.at(line, &self.path));
    }

    pub fn report_missing(&self, error: FieldError) {
        if !self.suppress_missing {
            self.report(error);
        }
    }

    pub fn warn(&self, error: FieldError) {
        note(&self.notes.warnings, error.at(self.line, &self.path));
    }

    pub fn accept<T>(&self, result: Result<T, FieldError>) -> Option<T> {
        result.map_err(|error| self.report(error)).ok()
    }

    /// The value, unless it is missing or null.
    pub fn node(&self) -> Option<&'a Node> {
        self.node.filter(|node| !node.is_null())
    }

    /// The scalar as it was written, so that `1.30` and `no` stay text. Empty counts as missing.
    pub fn text(&self) -> Option<&'a str> {
        let text = self.node()?.text();
        self.accept(
            text.ok_or_else(|| FieldError::new("expected text", "Put a single value here.")),
        )
        .filter(|text| !text.is_empty())
    }

    /// Like [`Self::text`], for fields where `null` is a word like any other and empty is a value.
    pub fn literal(&self) -> Option<&'a str> {
        match self.node {
            Some(node) if node.is_null() => node.text().map(|t| if t == "~" { "" } else { t }),
            Some(node) if node.text() == Some("") => Some(""),
            _ => self.text(),
        }
    }

    pub fn optional<T>(&self, parse: impl FnOnce(&'a str) -> Result<T, FieldError>) -> Option<T> {
        self.accept(placeholders::check(self.text()?).and_then(parse))
    }

    pub fn required<T>(
        &self,
        fix: &str,
        parse: impl FnOnce(&'a str) -> Result<T, FieldError>,
    ) -> Option<T> {
        if self.node().is_none_or(|node| node.text() == Some("")) {
            self.report_missing(FieldError::new("is missing", fix));
        }
        self.optional(parse)
    }

    pub fn boolean(&self) -> bool {
        let error = || {
            let placeholder =
                self.node.and_then(Node::text).and_then(|text| placeholders::check(text).err());
            placeholder.unwrap_or(FieldError::new(
                "expected true or false",
                "Write one of those, without quotes.",
            ))
        };
        self.node().and_then(|node| self.accept(node.boolean().ok_or_else(error))).unwrap_or(false)
    }

    pub fn items(&self) -> Vec<Self> {
        match self.node().map(|node| &node.value) {
            None => Vec::new(),
            Some(Value::List(items)) => (items.iter().enumerate())
                .map(|(n, item)| self.child(format!("{}[{n}]", self.path), item.line, Some(item)))
                .collect(),
            Some(_) => {
                self.report(FieldError::new(
                    "expected a list",
                    "Start each item on a line with \"- \".",
                ));
                Vec::new()
            }
        }
    }

    fn pairs(&self) -> Option<&'a [Pair]> {
        match self.node().map(|node| &node.value) {
            None => Some(&[]),
            Some(Value::Map(pairs)) => Some(pairs),
            Some(_) => {
                self.report(FieldError::new(
                    "expected a map",
                    "Put indented \"key: value\" lines here.",
                ));
                None
            }
        }
    }

    /// The entries of a map whose keys are the user's own.
    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let mut seen = BTreeSet::new();
        let entry = |pair: &'a Pair| {
            let path = self.below(&pair.key.escape_debug().to_string());
            let field = self.child(path, pair.line, Some(&pair.node));
            if !seen.insert(&pair.key) {
                field.report(twice());
            }
            (pair.key.as_str(), field)
        };
        self.pairs().unwrap_or_default().iter().map(entry).collect()
    }

    /// Keys match in any letter case, as they do for nodeadm.
    pub fn section(&self, known: &[&'static str]) -> Section<'a> {
        self.section_with(known, |_| false)
    }

    /// For another project's document, which has more fields. They are added to `rest`.
    pub fn part_of_section(&self, known: &[&'static str], rest: &mut Vec<String>) -> Section<'a> {
        self.section_with(known, |key| {
            let is_foreign = nearest(key, known).is_none()
                && key.chars().all(|c| c.is_ascii_alphanumeric() || "./-".contains(c));
            if is_foreign {
                rest.push(key.to_owned());
            }
            is_foreign
        })
    }

    fn section_with(
        &self,
        known: &[&'static str],
        mut is_allowed: impl FnMut(&str) -> bool,
    ) -> Section<'a> {
        let pairs = self.pairs();
        let field =
            Self { suppress_missing: self.suppress_missing || pairs.is_none(), ..self.clone() };
        let mut seen = BTreeSet::new();
        let mut misspelt = BTreeSet::new();
        for pair in pairs.unwrap_or_default() {
            let name = known.iter().find(|name| name.eq_ignore_ascii_case(&pair.key));
            let (shown, error) = match name {
                Some(name) if seen.insert(name) => continue,
                Some(name) => ((*name).to_owned(), twice()),
                None if is_allowed(&pair.key) => continue,
                None if pair.key.contains(placeholders::CURLY_QUOTES) => {
                    misspelt
                        .extend(nearest(pair.key.trim_matches(placeholders::CURLY_QUOTES), known));
                    self.child(self.path.clone(), pair.line, None)
                        .report(placeholders::curly_quotes());
                    continue;
                }
                None => {
                    let near = nearest(&pair.key, known);
                    misspelt.extend(near);
                    let fix = match near {
                        Some(name) => format!("Did you mean {name}?"),
                        None => format!("Remove it; the fields here are {}.", known.join(", ")),
                    };
                    (
                        shown_key(&pair.key, near.is_some(), &self.path),
                        FieldError::new("unknown field", fix),
                    )
                }
            };
            self.child(self.below(&shown), pair.line, None).report(error);
        }
        // Of a key that is given twice, the first counts.
        let by_key = pairs.unwrap_or_default().iter().rev();
        let pairs = by_key.map(|pair| (pair.key.to_ascii_lowercase(), pair)).collect();
        Section { field, pairs, misspelt }
    }
}

impl<'a> Section<'a> {
    pub fn get(&self, key: &str) -> Field<'a> {
        let pair = self.pairs.get(&key.to_ascii_lowercase()).copied();
        let line = pair.map_or(self.field.line, |pair| pair.line);
        let mut field = self.field.child(self.field.below(key), line, pair.map(|pair| &pair.node));
        field.suppress_missing =
            pair.is_none() && (field.suppress_missing || self.misspelt.contains(key));
        field.notes.lines.borrow_mut().insert(field.path.clone(), line);
        field
    }

    /// Reports that none of `keys` is there, unless a misspelling of one was reported.
    pub fn report_none_of(&self, keys: &[&str], error: FieldError) {
        if !keys.iter().any(|key| self.misspelt.contains(key)) {
            self.field.report_missing(error);
        }
    }
}

fn twice() -> FieldError {
    FieldError::new("is given twice", "Keep one of the two.")
}

fn nearest(key: &str, known: &[&'static str]) -> Option<&'static str> {
    let key = key.get(..key.len().min(64))?.to_ascii_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&key, &name.to_ascii_lowercase());
    let candidates = known.iter().filter(|name| name.len().abs_diff(key.len()) <= MAX_TYPOS);
    let best = candidates.copied().min_by_key(|name| distance(name))?;
    let tolerance = (best.len() / 3).clamp(1, MAX_TYPOS);
    if distance(best) <= tolerance { Some(best) } else { None }
}

/// A typo such as `{activationCode:VALUE}` turns a secret into a key, so a key is shown only as
/// far as it looks like a field's name.
fn shown_key(key: &str, near_a_name: bool, parent: &str) -> String {
    let name: String =
        key.chars().take_while(|c| c.is_ascii_alphanumeric() || "_-".contains(*c)).collect();
    let may_be_a_code = key.len() >= 20
        && (parent.ends_with("ssm") || parent.ends_with("Token") || name.len() >= 20);
    let lowercase = name.chars().filter(char::is_ascii_lowercase).count();
    let wordlike = name.chars().all(|c| c.is_ascii_alphabetic()) && lowercase * 4 >= name.len() * 3;
    if may_be_a_code && !near_a_name && !wordlike {
        "...".into()
    } else if name.len() < key.len() {
        name + "..."
    } else {
        name
    }
}
