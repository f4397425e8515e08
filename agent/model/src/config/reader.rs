//! Walks a tree field by field, and collects mistakes in place of stopping at the first.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use super::tree::{Node, Pair, Value};
use super::{Diagnostic, FieldError, slips};

#[derive(Default)]
pub struct Notes {
    pub mistakes: RefCell<Vec<Diagnostic>>,
    pub warnings: RefCell<Vec<Diagnostic>>,
    /// The line of each field that was looked at, for checks that come later.
    pub lines: RefCell<BTreeMap<String, usize>>,
}

/// A value with its place, or the place where a missing value belongs.
#[derive(Clone)]
pub struct Field<'a> {
    notes: &'a Notes,
    path: String,
    line: usize,
    node: Option<&'a Node>,
    /// A mistake nearby already explains why the value is missing.
    excused: bool,
}

/// A map whose keys are known.
pub struct Section<'a> {
    field: Field<'a>,
    pairs: &'a [Pair],
    misspelt: Vec<&'static str>,
}

impl<'a> Field<'a> {
    pub fn root(node: &'a Node, notes: &'a Notes) -> Self {
        Self { notes, path: String::new(), line: node.line, node: Some(node), excused: false }
    }

    fn child(&self, path: String, line: usize, node: Option<&'a Node>) -> Self {
        Self { notes: self.notes, path, line, node, excused: self.excused }
    }

    fn below(&self, key: &str) -> String {
        if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) }
    }

    pub fn report(&self, flaw: FieldError) {
        self.notes.mistakes.borrow_mut().push(flaw.at(self.line, &self.path));
    }

    /// Reports a flaw that is `lines` into a block of text.
    pub fn report_within(&self, lines: usize, flaw: FieldError) {
        let block = self.node.filter(|node| node.line > self.line);
        let line = block.map_or(self.line, |node| node.line + lines);
        self.notes.mistakes.borrow_mut().push(flaw.at(line, &self.path));
    }

    pub fn report_missing(&self, flaw: FieldError) {
        if !self.excused {
            self.report(flaw);
        }
    }

    pub fn warn(&self, flaw: FieldError) {
        self.notes.warnings.borrow_mut().push(flaw.at(self.line, &self.path));
    }

    pub fn accept<T>(&self, result: Result<T, FieldError>) -> Option<T> {
        result.map_err(|flaw| self.report(flaw)).ok()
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

    /// Like [`Self::text`], for places where `null` is a word like any other and empty is a value.
    pub fn literal(&self) -> Option<&'a str> {
        match self.node {
            Some(node) if node.is_null() => node.text().map(|t| if t == "~" { "" } else { t }),
            Some(node) if node.text() == Some("") => Some(""),
            _ => self.text(),
        }
    }

    pub fn optional<T>(&self, parse: impl FnOnce(&'a str) -> Result<T, FieldError>) -> Option<T> {
        self.accept(slips::check(self.text()?).and_then(parse))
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
        let flaw = || {
            let slip = self.node.and_then(Node::text).and_then(|text| slips::check(text).err());
            slip.unwrap_or(FieldError::new(
                "expected true or false",
                "Write one of those, without quotes.",
            ))
        };
        self.node().and_then(|node| self.accept(node.boolean().ok_or_else(flaw))).unwrap_or(false)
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

    /// For another program's document, which has more fields. They are added to `rest`.
    pub fn part_of_section(&self, known: &[&'static str], rest: &mut Vec<String>) -> Section<'a> {
        self.section_with(known, |key| {
            let is_own = nearest(key, known).is_none()
                && key.chars().all(|one| one.is_ascii_alphanumeric() || "./-".contains(one));
            rest.extend(is_own.then(|| key.to_owned()));
            is_own
        })
    }

    fn section_with(
        &self,
        known: &[&'static str],
        mut excuses: impl FnMut(&str) -> bool,
    ) -> Section<'a> {
        let pairs = self.pairs();
        let field = Self { excused: self.excused || pairs.is_none(), ..self.clone() };
        let (mut seen, mut misspelt) = (BTreeSet::new(), Vec::new());
        for pair in pairs.unwrap_or_default() {
            let name = known.iter().find(|name| name.eq_ignore_ascii_case(&pair.key));
            let (shown, flaw) = match name {
                Some(name) if seen.insert(name) => continue,
                Some(name) => ((*name).to_owned(), twice()),
                None if excuses(&pair.key) => continue,
                None if pair.key.contains(slips::CURLY_QUOTES) => {
                    misspelt.extend(nearest(pair.key.trim_matches(slips::CURLY_QUOTES), known));
                    self.child(self.path.clone(), pair.line, None).report(slips::curly_quotes());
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
            self.child(self.below(&shown), pair.line, None).report(flaw);
        }
        Section { field, pairs: pairs.unwrap_or_default(), misspelt }
    }
}

impl<'a> Section<'a> {
    pub fn get(&self, key: &str) -> Field<'a> {
        let pair = self.pairs.iter().find(|pair| pair.key.eq_ignore_ascii_case(key));
        let line = pair.map_or(self.field.line, |pair| pair.line);
        let mut field = self.field.child(self.field.below(key), line, pair.map(|pair| &pair.node));
        field.excused = pair.is_none() && (field.excused || self.misspelt.contains(&key));
        field.notes.lines.borrow_mut().insert(field.path.clone(), line);
        field
    }

    /// Reports that none of `keys` is there, unless a misspelling of one was reported.
    pub fn report_none_of(&self, keys: &[&str], flaw: FieldError) {
        if !keys.iter().any(|key| self.misspelt.contains(key)) {
            self.field.report_missing(flaw);
        }
    }
}

fn twice() -> FieldError {
    FieldError::new("is given twice", "Keep one of the two.")
}

fn nearest(key: &str, known: &[&'static str]) -> Option<&'static str> {
    let key = key.get(..key.len().min(64))?.to_ascii_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&key, &name.to_ascii_lowercase());
    let best = known.iter().copied().min_by_key(|name| distance(name))?;
    (distance(best) <= (best.len() / 3).clamp(1, 3)).then_some(best)
}

/// A slip such as `{activationCode:VALUE}` turns a secret into a key, so a key is shown only as
/// far as it looks like a field's name.
fn shown_key(key: &str, near_a_name: bool, parent: &str) -> String {
    let name: String =
        key.chars().take_while(|c| c.is_ascii_alphanumeric() || "_-".contains(*c)).collect();
    let may_be_a_code = key.len() >= 20
        && (parent.ends_with("ssm") || parent.ends_with("Token") || name.len() >= 20);
    let lowercase = name.chars().filter(char::is_ascii_lowercase).count();
    let wordlike = name.chars().all(|c| c.is_ascii_alphabetic()) && lowercase * 4 >= name.len() * 3;
    match () {
        () if may_be_a_code && !near_a_name && !wordlike => "...".into(),
        () if name.len() < key.len() => name + "...",
        () => name,
    }
}
