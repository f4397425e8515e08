//! No crate of the workspace has an import cycle among its modules.
#![allow(clippy::unwrap_used)]

mod graph;
mod modules;

use std::fs;
use std::path::Path;

#[test]
fn no_crate_has_an_import_cycle() {
    let crates = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../agent")).unwrap();
    let mut report = Vec::new();
    let mut module_count = 0;
    for directory in crates.map(Result::unwrap) {
        let roots = ["src/lib.rs", "src/main.rs"].map(|root| directory.path().join(root));
        for root in roots.iter().filter(|root| root.exists()) {
            let modules = modules::parse_crate(root, &|path| fs::read_to_string(path).ok());
            module_count += modules.len();
            for cycle in graph::cycles(&modules) {
                report.push(format!("{}: {cycle}", directory.file_name().display()));
            }
        }
    }
    assert!(module_count > 100, "only {module_count} modules were found");
    report.sort();
    assert!(report.is_empty(), "move a name to open each cycle:\n{}", report.join("\n"));
}

/// The cycles of a crate whose root is `lib.rs`.
fn cycles(files: &[(&str, &str)]) -> Vec<String> {
    let read = |path: &Path| {
        files.iter().find(|(name, _)| Path::new(name) == path).map(|(_, text)| (*text).to_owned())
    };
    graph::cycles(&modules::parse_crate(Path::new("lib.rs"), &read)).into_iter().collect()
}

#[test]
fn a_cycle_is_named_with_the_uses_that_close_it() {
    let found = cycles(&[
        ("lib.rs", "mod a; mod b; mod c; mod outside;"),
        ("a.rs", "use crate::b::B; pub struct A;"),
        ("b.rs", "use super::{c}; pub struct B; fn f() { c::g() }"),
        ("c.rs", "pub fn g() { assert!(matches!(x, crate::a::A)) }"),
        ("outside.rs", "use crate::a::A;"),
    ]);
    assert_eq!(found, ["a -> b -> c -> a (a uses crate::b::B; b uses c::g; c uses crate::a::A)"]);
}

#[test]
fn a_reexport_or_a_glob_hides_no_cycle() {
    let found = cycles(&[
        ("lib.rs", "mod a; mod b; pub use a::A as Renamed;"),
        ("a.rs", "use crate::b::*; pub struct A(B);"),
        ("b.rs", "pub struct B(crate::Renamed);"),
    ]);
    assert_eq!(found, ["a -> b -> a (a uses B; b uses crate::Renamed)"]);
}

#[test]
fn a_folder_counts_as_one_module_among_its_siblings() {
    let found = cycles(&[
        ("lib.rs", "mod folder; mod other;"),
        ("folder/mod.rs", "pub mod high; pub mod low;"),
        ("folder/high.rs", "use crate::other::Other;"),
        ("folder/low.rs", "pub struct Low;"),
        ("other.rs", "pub struct Other(crate::folder::low::Low);"),
    ]);
    assert!(matches!(&found[..], [cycle] if cycle.starts_with("folder -> other -> folder (")));
}

#[test]
fn siblings_inside_a_folder_are_checked_too() {
    let found = cycles(&[
        ("lib.rs", "mod top;"),
        ("top.rs", "mod a; mod b { pub fn g() { super::a::f() } }"),
        ("top/a.rs", "pub fn f() { super::b::g() }"),
    ]);
    assert!(matches!(&found[..], [cycle] if cycle.starts_with("top::a -> top::b -> top::a (")));
}

#[test]
fn a_parent_may_reexport_a_child_that_uses_it_but_may_not_use_that_child() {
    let with_parent = |parent| {
        let child = "pub fn f(_: super::Shared) {}";
        cycles(&[("lib.rs", "mod top;"), ("top/mod.rs", parent), ("top/child.rs", child)])
    };
    assert!(with_parent("mod child; pub use child::f; pub struct Shared;").is_empty());
    let found = with_parent("mod child; pub struct Shared; fn g() { child::f(Shared) }");
    assert!(matches!(&found[..], [cycle] if cycle.starts_with("top::child -> top::self -> ")));
}

#[test]
fn tests_variables_and_other_crates_make_no_cycle() {
    let found = cycles(&[
        ("lib.rs", "mod a; mod b;"),
        ("a.rs", "use crate::b::B; pub struct A;"),
        (
            "b.rs",
            "use other::a::A; pub struct B(A); fn f(a: u8) -> u8 { a }
             #[cfg(test)] mod tests { use crate::a::A; }",
        ),
    ]);
    assert_eq!(found, [""; 0]);
}
