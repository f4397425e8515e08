//! Finds the import cycles among a crate's modules.
//!
//! Each level of the module tree is a graph of its own. Its nodes are the children, each standing
//! for its whole subtree, and the parent's own code. A name belongs to the module that defines it,
//! however many re-exports lead there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::modules::{Module, Segments};

type Modules = BTreeMap<Segments, Module>;
/// For each node, the nodes that it uses, each with one example of the use.
type Graph = BTreeMap<Segments, BTreeMap<Segments, String>>;

/// Ends the search where aliases or globs refer to each other, as `use serde::serde` does.
const MAX_REEXPORTS: usize = 8;

/// Describes the shortest cycle through each node that is on one.
pub fn cycles(modules: &Modules) -> BTreeSet<String> {
    let graph = graph(modules);
    let cycles = graph.keys().filter_map(|start| shortest_cycle(&graph, start));
    cycles.map(|cycle| describe(&graph, cycle)).collect()
}

fn graph(modules: &Modules) -> Graph {
    let mut graph = Graph::new();
    for (user, module) in modules {
        let imports = module.imports.iter().map(|(path, is_reexport)| (path, *is_reexport));
        for (path, is_reexport) in imports.chain(module.mentions.iter().map(|path| (path, false))) {
            let Some(definer) = resolve(modules, user, path, MAX_REEXPORTS) else { continue };
            if definer == *user || (is_reexport && definer.starts_with(user)) {
                continue;
            }
            let shared = user.iter().zip(&definer).take_while(|(a, b)| a == b).count();
            let node = |module: &Segments| module.iter().take(shared + 1).cloned().collect();
            // A child is one node among its siblings, and its own code another among its children.
            let mut from: Segments = node(user);
            let mut to: Segments = node(&definer);
            for end in [&mut from, &mut to] {
                if end.len() == shared {
                    end.push("self".into());
                }
            }
            let example = || format!("{} uses {}", name(user), path.join("::"));
            graph.entry(from).or_default().entry(to).or_insert_with(example);
        }
    }
    graph
}

/// The module that defines the item that `path` names in `scope`. `None` for modules, for
/// local variables and for other crates' names.
fn resolve(modules: &Modules, scope: &Segments, path: &[String], hops: usize) -> Option<Segments> {
    let (first, rest) = path.split_first()?;
    let inner = match first.as_str() {
        "crate" => Vec::new(),
        "self" => scope.clone(),
        "super" => scope.split_last()?.1.to_vec(),
        _ => [scope, &path[..1]].concat(),
    };
    // A bare name is a variable or a function, even if a module has the same name.
    if !rest.is_empty() && modules.contains_key(&inner) {
        return resolve(modules, &inner, rest, hops);
    }
    let module = &modules[scope];
    if module.items.contains(first) {
        return Some(scope.clone());
    }
    let hops = hops.checked_sub(1)?;
    let aliased = module.aliases.get(first).map(|target| [target, rest].concat());
    let globbed = module.globs.iter().map(|prefix| [prefix, path].concat());
    aliased.into_iter().chain(globbed).find_map(|path| resolve(modules, scope, &path, hops))
}

fn shortest_cycle<'a>(graph: &'a Graph, start: &'a Segments) -> Option<Vec<&'a Segments>> {
    let mut visited = BTreeSet::new();
    let mut walks = VecDeque::from([vec![start]]);
    while let Some(walk) = walks.pop_front() {
        for next in graph.get(*walk.last()?).into_iter().flat_map(BTreeMap::keys) {
            if next == start {
                return Some(walk);
            }
            if visited.insert(next) {
                walks.push_back([&walk[..], &[next]].concat());
            }
        }
    }
    None
}

fn describe(graph: &Graph, mut cycle: Vec<&Segments>) -> String {
    let first = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap_or_default();
    cycle.rotate_left(first);
    cycle.push(cycle[0]);
    let nodes: Vec<_> = cycle.iter().map(|node| name(node)).collect();
    let examples: Vec<_> = cycle.windows(2).map(|edge| graph[edge[0]][edge[1]].as_str()).collect();
    format!("{} ({})", nodes.join(" -> "), examples.join("; "))
}

fn name(module: &Segments) -> String {
    if module.is_empty() { "crate".into() } else { module.join("::") }
}
