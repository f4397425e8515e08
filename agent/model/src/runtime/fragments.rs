//! Finds the files on the machine that containerd's configuration is merged from.
//!
//! Those in `config.d` are written for nodegraft and may set any key. The others are inherited: the
//! owner's `config.toml`, the files in `conf.d`, and whatever these import.

use std::collections::VecDeque;
use std::path::{Component, Path, PathBuf};

use toml::{Table, Value};

use super::syntax;
use crate::diagnostic::FieldError;
use crate::paths::{
    CONTAINERD_CONFIG, CONTAINERD_DROP_INS, CONTAINERD_FRAGMENTS, CONTAINERD_OWNER_CONFIG,
};
use crate::{Problem, Result};

/// A file's path and text.
pub type Fragment = (String, String);

/// Far more than any real configuration has. A link to a directory above it makes endless paths.
const MAX_FILES: usize = 1000;

/// The machine's files.
pub trait Files {
    fn read(&self, path: &str) -> Result<Option<String>>;
    /// The regular files that match a pattern in Go's syntax, in name order.
    fn glob(&self, pattern: &str) -> Result<Vec<String>>;
}

pub fn is_inherited(path: &str) -> bool {
    let path = Path::new(path);
    path.parent() != Some(Path::new(CONTAINERD_FRAGMENTS))
        || path.extension().is_none_or(|extension| extension != "toml")
}

/// All fragments, in the order in which they are merged. `owners_config` is the text of
/// `config.toml` while that is still the owner's. It is listed under the path of its copy.
pub fn collect(owners_config: Option<&str>, files: &impl Files) -> Result<Vec<Fragment>> {
    collect_with(owners_config, read_directory(CONTAINERD_DROP_INS, files)?, files)
}

/// As [`collect`], for a node that has not read `conf.d` so far. It begins to once an operator has
/// made `config.toml` import a file there.
pub fn collect_once_imported(config: &str, files: &impl Files) -> Result<Vec<Fragment>> {
    let imported = imported_by(config, files).unwrap_or_default();
    if imported.iter().any(|(path, _)| is_drop_in(path)) {
        collect(None, files)
    } else {
        collect_with(None, Vec::new(), files)
    }
}

pub fn is_drop_in(path: &str) -> bool {
    Path::new(path).starts_with(CONTAINERD_DROP_INS)
}

fn collect_with(
    owners_config: Option<&str>,
    drop_ins: Vec<Fragment>,
    files: &impl Files,
) -> Result<Vec<Fragment>> {
    let mut found = Vec::new();
    if let Some(text) = owners_config {
        found.push((CONTAINERD_OWNER_CONFIG.to_owned(), text.to_owned()));
        found.extend(imported_by(text, files)?);
    } else if let Some(text) = files.read(CONTAINERD_OWNER_CONFIG)? {
        load((CONTAINERD_OWNER_CONFIG.to_owned(), text), files, &mut found)?;
    }
    for drop_in in drop_ins {
        load(drop_in, files, &mut found)?;
    }
    found.extend(read_directory(CONTAINERD_FRAGMENTS, files)?);
    Ok(found)
}

/// The inherited files that a `config.toml` with this text imports, directly or not.
pub fn imported_by(text: &str, files: &impl Files) -> Result<Vec<Fragment>> {
    let mut found = Vec::new();
    load((CONTAINERD_CONFIG.to_owned(), text.to_owned()), files, &mut found)?;
    Ok(found.split_off(1))
}

fn read_directory(directory: &str, files: &impl Files) -> Result<Vec<Fragment>> {
    read_matches(&format!("{directory}/*.toml"), files)
}

fn read_matches(pattern: &str, files: &impl Files) -> Result<Vec<Fragment>> {
    let mut found = Vec::new();
    for path in files.glob(pattern)? {
        found.extend(files.read(&path)?.map(|text| (path, text)));
    }
    Ok(found)
}

/// Adds a file and its imports in containerd's order: breadth first, and each file once.
fn load(first: Fragment, files: &impl Files, found: &mut Vec<Fragment>) -> Result<()> {
    let mut pending = VecDeque::from([first]);
    while let Some((path, text)) = pending.pop_front() {
        if found.iter().any(|(loaded, _)| *loaded == path) {
            continue;
        }
        if found.len() == MAX_FILES {
            let cause = format!("more than {MAX_FILES} files are imported");
            return Err(unusable(&path, cause, "Look for a symlink loop among the imports."));
        }
        for import in imports(&path, &parse(&path, &text)?)? {
            let imported = read_import(&path, &import, files)?;
            pending.extend(imported.into_iter().filter(|(path, _)| is_followed(path)));
        }
        found.push((path, text));
    }
    Ok(())
}

fn is_followed(path: &str) -> bool {
    is_inherited(path)
        && ![CONTAINERD_CONFIG, CONTAINERD_OWNER_CONFIG].contains(&path)
        && !path.ends_with(".nodegraft-new")
}

fn read_import(importer: &str, import: &str, files: &impl Files) -> Result<Vec<Fragment>> {
    if import.contains('*') {
        return read_matches(import, files);
    }
    if !is_followed(import) {
        return Ok(Vec::new());
    }
    let text = files.read(import)?.ok_or_else(|| {
        let cause = format!("it imports {import}, which does not exist");
        unusable(importer, cause, "Create that file, or take it out of `imports`.")
    })?;
    Ok(vec![(import.to_owned(), text)])
}

/// The absolute paths and patterns that a file imports.
fn imports(path: &str, settings: &Table) -> Result<Vec<String>> {
    let Some(list) = settings.get("imports") else { return Ok(Vec::new()) };
    let names = list.as_array().and_then(|list| list.iter().map(Value::as_str).collect());
    let names: Vec<&str> = names.ok_or_else(|| {
        unusable(path, "`imports` is not a list of paths", "Write it like imports = [\"PATH\"].")
    })?;
    let directory = Path::new(path).parent().unwrap_or(Path::new("/"));
    Ok(names.into_iter().map(|name| normalize(&directory.join(name))).collect())
}

/// Resolves `..` in the text of the path, as containerd does.
fn normalize(path: &Path) -> String {
    let mut clean = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            clean.pop();
        } else {
            clean.push(component);
        }
    }
    clean.to_string_lossy().into_owned()
}

pub(crate) fn parse(path: &str, text: &str) -> Result<Table> {
    let parsed =
        if is_inherited(path) { syntax::parse_toml(text) } else { syntax::parse_explicit(text) };
    parsed.map_err(|(line, FieldError { cause, fix })| {
        unusable(path, format!("line {}: {cause}", line + 1), fix)
    })
}

pub(crate) fn unusable(path: &str, cause: impl Into<String>, fix: impl Into<String>) -> Problem {
    Problem::new(format!("cannot use the containerd settings in {path}"), cause, fix)
}

/// The paths whose change may change the fragments. A last part of `*` means a whole directory.
pub fn watched(fragments: &[Fragment]) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::from(CONTAINERD_OWNER_CONFIG)];
    paths.extend([CONTAINERD_DROP_INS, CONTAINERD_FRAGMENTS].map(|name| Path::new(name).join("*")));
    for (path, text) in fragments.iter().filter(|(path, _)| is_inherited(path)) {
        paths.push(path.into());
        let imports = parse(path, text).and_then(|settings| imports(path, &settings));
        for pattern in imports.iter().flatten().filter(|import| import.contains('*')) {
            let parts = Path::new(pattern).iter();
            let fixed = parts.take_while(|part| !part.to_string_lossy().contains(['*', '?', '[']));
            paths.push(fixed.collect::<PathBuf>().join("*"));
        }
    }
    paths
}
