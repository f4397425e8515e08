//! One nftables table as data, and the commands that lead from one state of it to another.

use std::collections::{BTreeMap, BTreeSet};

use super::syntax;
use crate::rules::GroupMember;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Table {
    /// A name always has the same hook.
    chains: BTreeMap<String, Chain>,
    /// A name always has the same type.
    sets: BTreeMap<String, Set>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Chain {
    /// With its priority.
    hook: Option<(&'static str, i32)>,
    rules: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Set {
    key_type: &'static str,
    members: BTreeSet<GroupMember>,
}

impl Table {
    pub fn has_chain(&self, name: &str) -> bool {
        self.chains.contains_key(name)
    }

    pub fn add_chain(&mut self, name: &str, rules: impl IntoIterator<Item = String>) {
        self.chains.insert(name.into(), Chain { hook: None, rules: Vec::from_iter(rules) });
    }

    /// What no rule drops goes on to other people's chains.
    pub fn add_base_chain(
        &mut self,
        name: &str,
        hook: (&'static str, i32),
        rules: impl IntoIterator<Item = String>,
    ) {
        self.chains.insert(name.into(), Chain { hook: Some(hook), rules: Vec::from_iter(rules) });
    }

    pub fn has_set(&self, name: &str) -> bool {
        self.sets.contains_key(name)
    }

    pub fn add_set(&mut self, name: &str, key_type: &'static str, members: BTreeSet<GroupMember>) {
        self.sets.insert(name.into(), Set { key_type, members });
    }

    /// Whatever is in the table of that family and name, if there is one.
    pub fn replacement(&self, table: &str) -> String {
        format!("add table {table}\ndelete table {table}\nadd table {table}\n")
            + &self.changes(&Self::default(), table)
    }

    /// After these, no packet reaches what only `old` has. `table` is the family and the name.
    pub fn changes(&self, old: &Self, table: &str) -> String {
        let mut script = String::new();
        for (name, Set { key_type, members }) in &self.sets {
            let none = BTreeSet::new();
            let before = old.sets.get(name).map_or(&none, |set| &set.members);
            if !old.sets.contains_key(name) {
                script += &format!("add set {table} {name} {{ type {key_type}; }}\n");
            }
            for (verb, changed) in
                [("delete", before.difference(members)), ("add", members.difference(before))]
            {
                if let Some(elements) = syntax::braced(changed.map(syntax::member)) {
                    script += &format!("{verb} element {table} {name} {elements}\n");
                }
            }
        }

        let mut rules = String::new();
        for (name, chain) in &self.chains {
            script += &match (old.chains.get(name), chain.hook) {
                (Some(before), _) if before == chain => continue,
                (Some(_), _) => format!("flush chain {table} {name}\n"),
                (None, None) => format!("add chain {table} {name}\n"),
                (None, Some((hook, priority))) => format!(
                    "add chain {table} {name} {{ type filter hook {hook} priority {priority}; policy accept; }}\n"
                ),
            };
            rules
                .extend(chain.rules.iter().map(|rule| format!("add rule {table} {name} {rule}\n")));
        }
        let gone = old.chains.keys().filter(|name| !self.has_chain(name));
        script.extend(gone.map(|name| format!("flush chain {table} {name}\n")));
        script + &rules
    }

    /// For a later transaction. Older kernels count a rule's references until its own has ended.
    pub fn removals(&self, old: &Self, table: &str) -> String {
        let chains = old.chains.keys().filter(|name| !self.has_chain(name));
        let sets = old.sets.keys().filter(|name| !self.sets.contains_key(*name));
        let chains = chains.map(|name| format!("delete chain {table} {name}\n"));
        chains.chain(sets.map(|name| format!("delete set {table} {name}\n"))).collect()
    }
}
