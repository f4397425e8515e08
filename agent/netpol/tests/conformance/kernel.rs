//! Loads the scripts for the IP table, and runs a new connection's first packet through it. It knows
//! only the statements that the scripts use, and panics at any other. The lab runs the real `nft`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use crate::reference::Connection;

#[derive(Default)]
pub struct Kernel {
    chains: BTreeMap<String, Vec<String>>,
    /// The base chains that a forwarded packet passes.
    on_the_way: BTreeSet<String>,
    sets: BTreeMap<String, BTreeSet<String>>,
}

/// Where the packet enters and leaves the node.
#[derive(Clone, Copy)]
pub struct Packet {
    pub connection: Connection,
    pub is_from_bridge: bool,
    pub is_to_bridge: bool,
}

fn elements(braced: &str) -> impl Iterator<Item = &str> {
    braced.trim_start_matches("{ ").trim_end_matches(" }").split(", ")
}

/// Takes a word, or a list in braces, off the front.
fn take<'a>(rest: &mut &'a str) -> &'a str {
    let end = if rest.starts_with('{') { rest.find('}').map(|at| at + 1) } else { rest.find(' ') };
    let (taken, after) = rest.split_at(end.unwrap_or(rest.len()));
    *rest = after.trim_start();
    taken
}

fn take_if(rest: &mut &str, words: &str) -> bool {
    rest.strip_prefix(words).inspect(|after| *rest = after.trim_start()).is_some()
}

fn is_in_range(value: &str, element: &str) -> bool {
    let number =
        |text: &str| text.parse().unwrap_or_else(|_| text.parse::<Ipv4Addr>().unwrap().to_bits());
    match element.split_once('-') {
        Some((first, last)) => (number(first)..=number(last)).contains(&number(value)),
        None => element == value,
    }
}

impl Kernel {
    pub fn load(&mut self, script: &str) {
        for line in script.lines() {
            let words: Vec<_> = line.splitn(6, ' ').collect();
            if words[2..4] != ["ip", "nodegraft-policy"] {
                continue;
            }
            let name = words.get(4).copied().unwrap_or_default();
            let rest = words.get(5).copied().unwrap_or_default();
            let is_done = match (words[0], words[1]) {
                ("add", "table") => true,
                ("delete", "table") => {
                    *self = Self::default();
                    true
                }
                ("add", "set") => self.sets.insert(name.into(), BTreeSet::new()).is_none(),
                ("delete", "set") => !self.refers_to(name) && self.sets.remove(name).is_some(),
                ("add", "element") => {
                    elements(rest).all(|member| self.set(name).insert(member.into()))
                }
                ("delete", "element") => elements(rest).all(|member| self.set(name).remove(member)),
                ("add", "chain") => {
                    if ["prerouting", "forward", "postrouting"]
                        .iter()
                        .any(|hook| rest.contains(hook))
                    {
                        self.on_the_way.insert(name.into());
                    }
                    self.chains.insert(name.into(), Vec::new()).is_none()
                }
                ("flush", "chain") => self.chains.insert(name.into(), Vec::new()).is_some(),
                ("delete", "chain") => {
                    self.on_the_way.remove(name);
                    !self.refers_to(name) && self.chains.remove(name).is_some()
                }
                ("add", "rule") => {
                    self.chains.get_mut(name).map(|rules| rules.push(rest.into())).is_some()
                }
                _ => false,
            };
            assert!(is_done, "the kernel would refuse: {line}");
        }
    }

    fn set(&mut self, name: &str) -> &mut BTreeSet<String> {
        self.sets.get_mut(name).unwrap()
    }

    fn refers_to(&self, name: &str) -> bool {
        self.chains
            .values()
            .flatten()
            .any(|rule| rule.split([' ', '@', ',']).any(|word| word == name))
    }

    pub fn forwards(&self, packet: Packet) -> bool {
        self.on_the_way.iter().all(|chain| self.run(&self.chains[chain], packet) != Some(false))
    }

    /// `None` if no rule has accepted or dropped it.
    fn run(&self, rules: &[String], packet: Packet) -> Option<bool> {
        for rule in rules {
            let Some(verdict) = self.verdict(rule, packet) else { continue };
            match verdict.split_once(' ') {
                Some(("goto", chain)) => return self.run(&self.chains[chain], packet),
                Some(("jump", chain)) => match self.run(&self.chains[chain], packet) {
                    None => continue,
                    decided => return decided,
                },
                _ => assert!(matches!(verdict, "accept" | "drop"), "{rule}"),
            }
            return Some(verdict == "accept");
        }
        None
    }

    /// `None` if the packet does not match.
    fn verdict<'a>(&self, rule: &'a str, packet: Packet) -> Option<&'a str> {
        let mut rest = rule;
        loop {
            let matches = if rest.starts_with("ct ") || rest.starts_with("fib saddr type local") {
                false
            } else if take_if(&mut rest, "iifname \"graft-pods\"") {
                packet.is_from_bridge
            } else if take_if(&mut rest, "oifname \"graft-pods\"") {
                take_if(&mut rest, "fib daddr type unicast");
                packet.is_to_bridge
            } else if take_if(&mut rest, "log group") {
                take(&mut rest).parse::<u16>().is_ok()
            } else if ["ip ", "tcp ", "udp ", "sctp "].iter().any(|start| rest.starts_with(start)) {
                let mut value = field(&mut rest, packet.connection)?;
                if take_if(&mut rest, ". ") {
                    value = format!("{value} . {}", field(&mut rest, packet.connection)?);
                }
                if take_if(&mut rest, "vmap") {
                    let mut entries = elements(rest).map(|entry| entry.split_once(" : ").unwrap());
                    return entries.find(|(key, _)| *key == value).map(|(_, verdict)| verdict);
                }
                let is_negated = take_if(&mut rest, "!=");
                is_negated != self.contains(take(&mut rest), &value)
            } else {
                return Some(rest);
            };
            if !matches {
                return None;
            }
        }
    }

    fn contains(&self, operand: &str, value: &str) -> bool {
        match operand.strip_prefix('@') {
            Some(set) => self.sets[set].contains(value),
            None => elements(operand).any(|element| is_in_range(value, element)),
        }
    }
}

/// `None` for a field of another protocol.
fn field(rest: &mut &str, connection: Connection) -> Option<String> {
    match (take(rest), take(rest)) {
        ("ip", "saddr") => Some(connection.source.to_string()),
        ("ip", "daddr") => Some(connection.destination.to_string()),
        (protocol, "dport") => {
            protocol.eq_ignore_ascii_case(connection.protocol).then(|| connection.port.to_string())
        }
        other => panic!("{other:?}"),
    }
}
