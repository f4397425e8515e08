//! Somebody else's filter rules, as far as it takes to tell whether they stop the node's traffic.
//!
//! What cannot be known is read in the packet's favour, so a packet is said to be dropped only if it is.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ipnet::Ipv4Net;

/// The kernel allows no deeper jumps.
const MAX_DEPTH: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Input,
    Forward,
}

/// The first packet of a TCP connection over IPv4. What is `None` or empty may be anything.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Packet {
    pub direction: Direction,
    pub input: Option<&'static str>,
    pub output: Option<&'static str>,
    pub sources: Vec<Ipv4Net>,
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Condition {
    /// Interface names, which may end in a wildcard.
    Input(Vec<String>),
    Output(Vec<String>),
    Source(Vec<Ipv4Net>),
    Port(Vec<RangeInclusive<u16>>),
    /// It is the same for every [`Packet`].
    Constant(bool),
    Not(Box<Condition>),
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Accept,
    Drop,
    Return,
    Jump(String),
    Goto(String),
    Log,
    Continue,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    pub conditions: Vec<Condition>,
    pub target: Target,
    /// For people.
    pub text: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Chain {
    /// Only a base chain has one.
    pub hook: Option<Direction>,
    pub drops_by_default: bool,
    pub rules: Vec<Rule>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Table {
    pub chains: BTreeMap<String, Chain>,
}

/// Where a packet ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dropped<'a> {
    pub base_chain: &'a str,
    /// `None` for the chain's policy, and for a rule that has no condition.
    pub by_rule: Option<&'a Rule>,
}

enum Fate<'a> {
    Accepted,
    Dropped(&'a Rule),
    Undecided,
}

impl Condition {
    /// `None` if it may or may not hold.
    fn holds(&self, packet: &Packet) -> Option<bool> {
        let is_among = |names: &[String], name: Option<&str>| {
            let matches = |pattern: &String| match pattern.strip_suffix(['+', '*']) {
                Some(prefix) => name.map(|name| name.starts_with(prefix)),
                None if pattern == "lo" => Some(false),
                None => name.map(|name| name == pattern),
            };
            let answers = Vec::from_iter(names.iter().map(matches));
            if answers.contains(&None) { None } else { Some(answers.contains(&Some(true))) }
        };
        match self {
            Self::Input(names) => is_among(names, packet.input),
            Self::Output(names) => is_among(names, packet.output),
            Self::Source(_) if packet.sources.is_empty() => None,
            Self::Source(networks) => {
                let is_inside = |own: &Ipv4Net| networks.iter().any(|cidr| cidr.contains(own));
                let overlaps = |own: &Ipv4Net| {
                    is_inside(own) || networks.iter().any(|cidr| own.contains(cidr))
                };
                if packet.sources.iter().all(is_inside) {
                    Some(true)
                } else if packet.sources.iter().any(overlaps) {
                    None
                } else {
                    Some(false)
                }
            }
            Self::Port(ranges) => {
                packet.port.map(|port| ranges.iter().any(|range| range.contains(&port)))
            }
            Self::Constant(holds) => Some(*holds),
            Self::Not(condition) => condition.holds(packet).map(|holds| !holds),
            Self::Unknown => None,
        }
    }
}

impl Rule {
    pub fn jumps_to(&self, chain: &str) -> bool {
        matches!(&self.target, Target::Jump(name) if name == chain)
    }
}

impl Table {
    pub fn rules(&self, chain: &str) -> &[Rule] {
        self.chains.get(chain).map_or(&[], |chain| &chain.rules)
    }

    pub fn drops(&self, packet: &Packet) -> Option<Dropped<'_>> {
        let mut base_chains =
            self.chains.iter().filter(|(_, chain)| chain.hook == Some(packet.direction));
        base_chains.find_map(|(base_chain, chain)| {
            let by_rule = match self.fate(base_chain, packet, 0) {
                Fate::Dropped(rule) => Some(rule).filter(|rule| !rule.conditions.is_empty()),
                Fate::Undecided if chain.drops_by_default => None,
                Fate::Undecided | Fate::Accepted => return None,
            };
            Some(Dropped { base_chain, by_rule })
        })
    }

    fn fate(&self, chain: &str, packet: &Packet, depth: usize) -> Fate<'_> {
        for rule in self.rules(chain) {
            let answers = Vec::from_iter(rule.conditions.iter().map(|each| each.holds(packet)));
            if answers.contains(&Some(false)) {
                continue;
            }
            let is_certain = !answers.contains(&None);
            match &rule.target {
                Target::Accept => return Fate::Accepted,
                Target::Drop if is_certain => return Fate::Dropped(rule),
                Target::Return if is_certain || depth > 0 => break,
                Target::Jump(next) | Target::Goto(next) if depth < MAX_DEPTH => {
                    match self.fate(next, packet, depth + 1) {
                        Fate::Accepted => return Fate::Accepted,
                        Fate::Dropped(rule) if is_certain => return Fate::Dropped(rule),
                        _ if is_certain && matches!(rule.target, Target::Goto(_)) => break,
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        Fate::Undecided
    }

    /// Whether some packet could end at this rule, or in a chain that it leads to.
    pub(super) fn may_drop(&self, rule: &Rule, depth: usize) -> bool {
        match &rule.target {
            Target::Drop => true,
            Target::Jump(next) | Target::Goto(next) if depth < MAX_DEPTH => {
                self.rules(next).iter().any(|rule| self.may_drop(rule, depth + 1))
            }
            _ => false,
        }
    }

    /// Gives the chain of each jump that it has removed.
    pub(super) fn remove_jumps_to(&mut self, target: &str) -> Vec<String> {
        let mut callers = Vec::new();
        for (name, chain) in &mut self.chains {
            let is_jump = |rule: &mut Rule| rule.conditions.is_empty() && rule.jumps_to(target);
            callers.extend(chain.rules.extract_if(.., is_jump).map(|_| name.clone()));
        }
        callers
    }

    /// The chain and the index at which the owner's own rules end, and the default begins. The rules
    /// that log a packet before it is dropped are part of the default.
    pub(super) fn default_position<'a>(&'a self, base: &'a str) -> (&'a str, usize) {
        let (chain, index) = self.catch_all(base, 0).unwrap_or((base, self.rules(base).len()));
        let own = self.rules(chain)[..index].iter().rposition(|rule| rule.target != Target::Log);
        (chain, own.map_or(0, |last| last + 1))
    }

    fn catch_all<'a>(&'a self, chain: &'a str, depth: usize) -> Option<(&'a str, usize)> {
        for (index, rule) in self.rules(chain).iter().enumerate() {
            let here = Some((chain, index));
            match &rule.target {
                // Only some packets get past this.
                Target::Return if depth > 0 => return None,
                _ if !rule.conditions.is_empty() => {}
                Target::Drop => return here,
                // In these, ufw prepares for its default.
                Target::Jump(next) if next.starts_with("ufw-after-") => return here,
                Target::Jump(next) | Target::Goto(next) if depth < MAX_DEPTH => {
                    let Some((inner, at)) = self.catch_all(next, depth + 1) else { continue };
                    let has_own_drops = inner != next
                        || self.rules(inner)[..at].iter().any(|rule| self.may_drop(rule, depth));
                    return if has_own_drops { Some((inner, at)) } else { here };
                }
                _ => {}
            }
        }
        None
    }
}
