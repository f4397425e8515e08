//! Picks the overlay's address ranges.

use ipnet::Ipv4Net;
use model::cidr::overlap;
use model::{Problem, Result};

/// Where to look after the first choice, in order. Homes and offices use 192.168/16 and the start of
/// 10/8, Docker the start of 172.16/12, and Tailscale all of 100.64/10.
const POOLS: [&str; 3] = ["10.128.0.0/9", "172.24.0.0/13", "100.64.0.0/10"];

fn pick(first_choice: &str, sizes: &[u8], taken: &[Ipv4Net]) -> Option<Ipv4Net> {
    let others = POOLS.into_iter().flat_map(|pool| sizes.iter().map(move |&size| (pool, size)));
    let places = [(first_choice, sizes[0])].into_iter().chain(others);
    let mut candidates = places
        .filter_map(|(pool, size)| pool.parse::<Ipv4Net>().ok()?.subnets(size).ok())
        .flatten();
    candidates.find(|&cidr| !taken.iter().any(|&other| overlap(cidr, other)))
}

fn none_free(kind: &str) -> Problem {
    Problem::new(
        format!("cannot pick a range for the {kind}s"),
        format!("no range in {} is free", POOLS.join(", ")),
        format!("Name one with --{kind}-cidr."),
    )
}

/// A /20, for about 4,000 nodes.
pub fn for_nodes(taken: &[Ipv4Net]) -> Result<Ipv4Net> {
    pick("10.200.0.0/13", &[20], taken).ok_or_else(|| none_free("node"))
}

/// A /12 where there is room, which has a /24 for each of those nodes.
pub fn for_pods(taken: &[Ipv4Net]) -> Result<Ipv4Net> {
    pick("10.208.0.0/12", &[12, 14, 16], taken).ok_or_else(|| none_free("pod"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn picked(taken: &[&str]) -> Result<[String; 2]> {
        let mut taken = Vec::from_iter(taken.iter().map(|cidr| cidr.parse().unwrap()));
        let nodes = for_nodes(&taken)?;
        taken.push(nodes);
        Ok([nodes.to_string(), for_pods(&taken)?.to_string()])
    }

    #[test]
    fn the_first_free_ranges_are_picked() {
        assert_eq!(picked(&["10.0.0.0/16"]).unwrap(), ["10.200.0.0/20", "10.208.0.0/12"]);
        assert_eq!(
            picked(&["10.200.3.7/32", "10.210.0.0/24"]).unwrap(),
            ["10.200.16.0/20", "10.128.0.0/12"]
        );
        assert_eq!(picked(&["10.0.0.0/8"]).unwrap(), ["172.24.0.0/20", "172.28.0.0/14"]);
        assert_eq!(
            picked(&["10.0.0.0/8", "172.16.0.0/12"]).unwrap(),
            ["100.64.0.0/20", "100.80.0.0/12"]
        );
    }

    #[test]
    fn with_none_free_the_flag_is_named() {
        let problem = picked(&["10.0.0.0/8", "172.16.0.0/12", "100.64.0.0/10"]).unwrap_err();
        assert!(problem.fix.contains("--node-cidr"));
    }
}
