//! Reads what `iptables -S` prints.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::filter::{Condition, Direction, Rule, Table, Target};

pub fn parse(listing: &str) -> Table {
    let mut table = Table::default();
    for line in listing.lines() {
        let words = shlex::split(line).unwrap_or_default();
        let [verb, name, rest @ ..] = &Vec::from_iter(words.iter().map(String::as_str))[..] else {
            continue;
        };
        if !["-P", "-N", "-A"].contains(verb) {
            continue;
        }
        let chain = table.chains.entry((*name).to_owned()).or_default();
        match *verb {
            "-P" => {
                chain.drops_by_default = rest == ["DROP"];
                chain.hook = match *name {
                    "INPUT" => Some(Direction::Input),
                    "FORWARD" => Some(Direction::Forward),
                    _ => None,
                };
            }
            "-A" => chain.rules.push(rule(rest, line)),
            _ => {}
        }
    }
    table
}

fn rule(mut words: &[&str], text: &str) -> Rule {
    let mut rule = Rule { conditions: Vec::new(), target: Target::Continue, text: text.into() };
    loop {
        let is_negated = words.first() == Some(&"!");
        let Some((&option, rest)) = words[usize::from(is_negated)..].split_first() else { break };
        let value = rest.first().copied().unwrap_or_default();
        let condition = match option {
            "-j" | "-g" => {
                rule.target = target(option, value);
                break;
            }
            "-m" | "--comment" => None,
            _ => Some(condition(option, value)),
        };
        rule.conditions.extend(condition.map(|condition| {
            if is_negated { Condition::Not(condition.into()) } else { condition }
        }));
        let is_value = |word: &&&str| **word != "!" && !word.starts_with('-');
        let values =
            if option == "--comment" { 1 } else { rest.iter().take_while(is_value).count() };
        words = rest.get(values..).unwrap_or_default();
    }
    rule
}

fn target(option: &str, name: &str) -> Target {
    match name {
        // A queue leads to a process that may accept the packet.
        "ACCEPT" | "NFQUEUE" => Target::Accept,
        "DROP" | "REJECT" => Target::Drop,
        "RETURN" => Target::Return,
        "LOG" | "NFLOG" => Target::Log,
        _ if option == "-g" => Target::Goto(name.into()),
        _ => Target::Jump(name.into()),
    }
}

fn condition(option: &str, value: &str) -> Condition {
    let range = |text: &str| {
        let (first, last) = text.split_once(':').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let network = |text: &str| {
        text.parse::<Ipv4Net>().ok().or_else(|| text.parse::<Ipv4Addr>().ok().map(Ipv4Net::from))
    };
    let known = match option {
        "-i" => Some(Condition::Input(vec![value.into()])),
        "-o" => Some(Condition::Output(vec![value.into()])),
        "-s" => network(value).map(|network| Condition::Source(vec![network])),
        "-p" => Some(Condition::Constant(["tcp", "6"].contains(&value))),
        "--dport" | "--dports" => {
            value.split(',').map(range).collect::<Option<_>>().map(Condition::Port)
        }
        "--ctstate" | "--state" => {
            Some(Condition::Constant(value.split(',').any(|state| state == "NEW")))
        }
        _ => None,
    };
    known.unwrap_or(Condition::Unknown)
}
