//! Reads what `nft --json` prints.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde_json::Value;

use super::filter::{Condition, Direction, Rule, Table, Target};

fn objects<'a>(listing: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    listing["nftables"].as_array().into_iter().flatten().filter_map(move |item| item.get(kind))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn hook(chain: &Value) -> Option<Direction> {
    match (text(&chain["type"]), text(&chain["hook"])) {
        ("filter", "input") => Some(Direction::Input),
        ("filter", "forward") => Some(Direction::Forward),
        _ => None,
    }
}

/// From a list of chains: the family and the name of each table that filters IPv4, leaving out the
/// base chains that `is_known` by their family, table and name.
pub fn filtering_tables(
    chains: &Value,
    is_known: impl Fn(&str, &str, &str) -> bool,
) -> BTreeSet<(String, String)> {
    let filters = objects(chains, "chain").filter(|chain| {
        ["ip", "inet"].contains(&text(&chain["family"]))
            && hook(chain).is_some()
            && !is_known(text(&chain["family"]), text(&chain["table"]), text(&chain["name"]))
    });
    filters.map(|chain| (text(&chain["family"]).into(), text(&chain["table"]).into())).collect()
}

pub fn parse(listing: &Value) -> Table {
    let mut table = Table::default();
    for listed in objects(listing, "chain") {
        let chain = table.chains.entry(text(&listed["name"]).into()).or_default();
        chain.hook = hook(listed);
        chain.drops_by_default = listed["policy"] == "drop";
    }
    for listed in objects(listing, "rule") {
        table.chains.entry(text(&listed["chain"]).into()).or_default().rules.extend(rules(listed));
    }
    table
}

/// A verdict map becomes a rule for each of its elements.
fn rules(listed: &Value) -> Vec<Rule> {
    let text = format!("the rule with the handle {}", listed["handle"]);
    let mut rule = Rule { conditions: Vec::new(), target: Target::Continue, text };
    for statement in listed["expr"].as_array().into_iter().flatten() {
        if let Some(comparison) = statement.get("match") {
            let condition = condition(&comparison["left"], &comparison["right"]);
            rule.conditions.push(match comparison["op"].as_str() {
                Some("==" | "in") => condition,
                Some("!=") if is_tcp_over_ipv4(&comparison["left"]) => {
                    Condition::Not(condition.into())
                }
                _ if !is_tcp_over_ipv4(&comparison["left"]) => Condition::Constant(false),
                _ => Condition::Unknown,
            });
        } else if let Some(map) = statement.get("vmap") {
            let Some(elements) = map["data"]["set"].as_array() else {
                rule.target = Target::Accept;
                break;
            };
            let of_element = |element: &Value| {
                let mut rule = rule.clone();
                rule.conditions.push(condition(&map["key"], &element[0]));
                Rule { target: target(&element[1]).unwrap_or(Target::Continue), ..rule }
            };
            return elements.iter().map(of_element).collect();
        } else if let Some(target) = target(statement) {
            rule.target = target;
        } else if !["counter", "log"].iter().any(|key| statement.get(key).is_some()) {
            rule.conditions.push(Condition::Unknown);
        }
    }
    vec![rule]
}

fn target(statement: &Value) -> Option<Target> {
    let (key, value) = statement.as_object()?.iter().next()?;
    Some(match key.as_str() {
        "accept" | "queue" => Target::Accept,
        "drop" | "reject" => Target::Drop,
        "return" => Target::Return,
        "jump" => Target::Jump(text(&value["target"]).into()),
        "goto" => Target::Goto(text(&value["target"]).into()),
        _ => return None,
    })
}

/// A field of another protocol's header matches no such packet, whatever it is compared with.
fn is_tcp_over_ipv4(field: &Value) -> bool {
    field["payload"]["protocol"]
        .as_str()
        .is_none_or(|name| ["ip", "tcp", "th", "ether"].contains(&name))
}

fn condition(field: &Value, wanted: &Value) -> Condition {
    if !is_tcp_over_ipv4(field) {
        return Condition::Constant(false);
    }
    let values = match wanted.get("set").unwrap_or(wanted) {
        Value::Array(values) => Vec::from_iter(values),
        // The elements of a named set are not looked up.
        Value::String(name) if name.starts_with('@') => return Condition::Unknown,
        only => vec![only],
    };
    let names =
        || values.iter().map(|name| name.as_str().map(str::to_owned)).collect::<Option<_>>();
    let includes =
        |name: &str| Some(Condition::Constant(values.iter().any(|value| *value == name)));
    let known = match (
        text(&field["meta"]["key"]),
        text(&field["ct"]["key"]),
        text(&field["payload"]["field"]),
    ) {
        ("iif" | "iifname", ..) => names().map(Condition::Input),
        ("oif" | "oifname", ..) => names().map(Condition::Output),
        ("l4proto", ..) | (_, _, "protocol") if values.iter().any(|value| *value == 6) => {
            Some(Condition::Constant(true))
        }
        ("l4proto", ..) | (_, _, "protocol") => includes("tcp"),
        ("nfproto", ..) => includes("ipv4"),
        (_, "state", _) => includes("new"),
        (_, "status", _) if values.iter().all(|value| *value == "dnat") => {
            Some(Condition::Constant(false))
        }
        (_, _, "dport") => {
            values.iter().map(|value| ports(value)).collect::<Option<_>>().map(Condition::Port)
        }
        (_, _, "saddr") if field["payload"]["protocol"] == "ip" => {
            values.iter().map(|value| network(value)).collect::<Option<_>>().map(Condition::Source)
        }
        _ => None,
    };
    known.unwrap_or(Condition::Unknown)
}

fn ports(value: &Value) -> Option<std::ops::RangeInclusive<u16>> {
    let number = |value: &Value| u16::try_from(value.as_u64()?).ok();
    match value.get("range") {
        Some(range) => Some(number(&range[0])?..=number(&range[1])?),
        None => number(value).map(|port| port..=port),
    }
}

fn network(value: &Value) -> Option<Ipv4Net> {
    let Some(prefix) = value.get("prefix") else {
        return text(value).parse::<Ipv4Addr>().ok().map(Ipv4Net::from);
    };
    Ipv4Net::new(text(&prefix["addr"]).parse().ok()?, prefix["len"].as_u64()?.try_into().ok()?).ok()
}
