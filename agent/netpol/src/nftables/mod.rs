//! The node's two nftables tables, as scripts for `nft -f`, which applies each in one transaction.
//!
//! No text from the cluster goes into a script. The syntax is that of nft 0.9.3.

mod bridge;
mod endpoint;
mod ip;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};

use model::paths::POLICY_TABLE as TABLE;

pub use self::endpoint::Endpoint;
pub use self::ip::log_group;
use crate::rules::{GroupMember, Rules};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ruleset {
    /// Both tables, with their named sets empty.
    tables: String,
    sets: BTreeMap<String, BTreeSet<GroupMember>>,
}

impl Ruleset {
    pub fn new(rules: &Rules, endpoints: &[Endpoint]) -> Self {
        let ip::Table { body, sets } = ip::table(rules, endpoints);
        let tables = syntax::replace_table("ip", &body)
            + &syntax::replace_table("bridge", &bridge::table(rules, endpoints));
        Self { tables, sets }
    }

    /// It replaces the tables, whatever is in them.
    pub fn whole(&self) -> String {
        let additions = self.sets.iter().map(|(set, members)| elements("add", set, members.iter()));
        self.tables.clone() + &String::from_iter(additions)
    }

    /// For tables that hold `applied`. It is empty if there is nothing to do.
    pub fn since(&self, applied: &Self) -> String {
        if self.tables != applied.tables {
            return self.whole();
        }
        let changes = self.sets.iter().map(|(set, members)| {
            let before = &applied.sets[set];
            elements("delete", set, before.difference(members))
                + &elements("add", set, members.difference(before))
        });
        changes.collect()
    }
}

fn elements<'a>(verb: &str, set: &str, members: impl Iterator<Item = &'a GroupMember>) -> String {
    let members: Vec<_> = members.map(syntax::member).collect();
    if members.is_empty() {
        return String::new();
    }
    format!("{verb} element ip {TABLE} {set} {{ {} }}\n", members.join(", "))
}
