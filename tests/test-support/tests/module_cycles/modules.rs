//! Parses a crate's sources into its modules, and the paths that each module mentions.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, ItemMod, ItemUse, Lit, Meta, UseTree, Visibility};

/// The segments of a path. A module's own path is relative to the crate root, which is empty.
pub type Segments = Vec<String>;
pub type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

#[derive(Default)]
pub struct Module {
    /// The names of the items that it defines, other than modules.
    pub items: Vec<String>,
    /// What each name that a `use` brings into scope stands for, as written.
    pub aliases: BTreeMap<String, Segments>,
    /// The prefixes of its glob imports, as written.
    pub globs: Vec<Segments>,
    /// The paths of its `use` items, each with whether it is a re-export.
    pub imports: Vec<(Segments, bool)>,
    /// The paths in the rest of its code, as written.
    pub mentions: Vec<Segments>,
}

/// Test-only code is left out, because a test may use any module.
pub fn parse_crate(root: &Path, read: ReadFile<'_>) -> BTreeMap<Segments, Module> {
    let mut parser = Parser { read, modules: BTreeMap::new() };
    parser.file(Vec::new(), root);
    parser.modules
}

struct Parser<'a> {
    read: ReadFile<'a>,
    modules: BTreeMap<Segments, Module>,
}

impl Parser<'_> {
    fn file(&mut self, name: Segments, path: &Path) {
        let text = (self.read)(path).unwrap_or_else(|| panic!("cannot read {}", path.display()));
        let file = syn::parse_file(&text).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
        let directory = if name.is_empty() || path.ends_with("mod.rs") {
            path.with_file_name("")
        } else {
            path.with_extension("")
        };
        self.items(name, &file.items, path, &directory);
    }

    /// `directory` holds the files of the module's children.
    fn items(&mut self, name: Segments, items: &[Item], file: &Path, directory: &Path) {
        let mut module = Module::default();
        for item in items.iter().filter(|item| !is_test_only(item)) {
            let Item::Mod(child) = item else {
                module.items.extend(item_name(item));
                module.visit_item(item);
                continue;
            };
            let child_name = [&name[..], &[child.ident.to_string()]].concat();
            let child_directory = directory.join(child.ident.to_string());
            match &child.content {
                Some((_, inline)) => self.items(child_name, inline, file, &child_directory),
                None => self.file(child_name, &self.file_of(child, file, &child_directory)),
            }
        }
        self.modules.insert(name, module);
    }

    fn file_of(&self, module: &ItemMod, parent_file: &Path, directory: &Path) -> PathBuf {
        if let Some(path) = module.attrs.iter().find_map(path_attribute) {
            return parent_file.with_file_name(path);
        }
        let flat = directory.with_extension("rs");
        if (self.read)(&flat).is_some() { flat } else { directory.join("mod.rs") }
    }
}

fn path_attribute(attribute: &Attribute) -> Option<String> {
    if let Meta::NameValue(pair) = &attribute.meta
        && pair.path.is_ident("path")
        && let Expr::Lit(literal) = &pair.value
        && let Lit::Str(path) = &literal.lit
    {
        return Some(path.value());
    }
    None
}

fn is_test_only(item: &Item) -> bool {
    let attributes = match item {
        Item::Const(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => return false,
    };
    attributes.iter().any(|attribute| {
        matches!(&attribute.meta, Meta::List(list)
            if list.path.is_ident("cfg") && list.tokens.to_string() == "test")
    })
}

fn item_name(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}

impl Module {
    fn add_use(&mut self, mut path: Segments, tree: &UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(path, &step.tree, is_reexport);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree, is_reexport);
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(path),
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if name != "self" {
            path.push(name.to_string());
        }
        if let Some(alias) = alias.or_else(|| path.last().cloned()) {
            self.aliases.insert(alias, path.clone());
        }
        self.imports.push((path, is_reexport));
    }

    /// A macro's arguments have no syntax tree, so this takes every `a::b` among the tokens.
    fn add_paths_in(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut follows_separator = false;
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    follows_separator |= punct.spacing() == Spacing::Joint;
                    continue;
                }
                TokenTree::Ident(name) if follows_separator => path.push(name.to_string()),
                TokenTree::Ident(name) => {
                    self.add_qualified(std::mem::replace(&mut path, vec![name.to_string()]));
                }
                TokenTree::Group(group) => self.add_paths_in(group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
            follows_separator = false;
        }
        self.add_qualified(path);
    }

    fn add_qualified(&mut self, path: Segments) {
        if path.len() > 1 {
            self.mentions.push(path);
        }
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.add_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited));
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mentions.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_paths_in(call.tokens.clone());
        visit::visit_macro(self, call);
    }

    /// `pub(super)` names a module without using it.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
