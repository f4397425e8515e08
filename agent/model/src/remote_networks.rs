//! EKS's rules for a cluster's remote node and pod networks.

use ipnet::{IpNet, Ipv4Net};

use crate::cidr::overlap;
use crate::{Problem, Result};

/// In each of the two lists.
pub const MAX_CIDRS: usize = 15;
/// RFC 1918 and carrier-grade NAT.
const ALLOWED: [&str; 4] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"];

pub fn is_allowed(cidr: IpNet) -> bool {
    ALLOWED.iter().flat_map(|range| range.parse::<IpNet>()).any(|range| range.contains(&cidr))
}

/// Those of `wanted` that no network of the list covers.
pub fn missing(list: &[IpNet], wanted: &[Ipv4Net]) -> Vec<Ipv4Net> {
    let is_covered = |cidr: &Ipv4Net| list.iter().any(|listed| listed.contains(&IpNet::V4(*cidr)));
    wanted.iter().copied().filter(|cidr| !is_covered(cidr)).collect()
}

/// Fails where EKS would refuse these two lists. `reserved` has the VPC's networks and the Service
/// range, each with what it is.
pub fn check(nodes: &[IpNet], pods: &[IpNet], reserved: &[(IpNet, &str)]) -> Result<()> {
    let refuse = |cause: String, fix: &str| {
        Err(Problem::new("EKS would refuse these remote networks", cause, fix))
    };
    for (list, kind) in [(nodes, "node"), (pods, "pod")] {
        if list.len() > MAX_CIDRS {
            let cause =
                format!("there would be {} {kind} networks, and it takes {MAX_CIDRS}", list.len());
            return refuse(cause, "Replace some of them with one range that covers them.");
        }
    }
    let all = [nodes, pods].concat();
    for (index, &cidr) in all.iter().enumerate() {
        if !is_allowed(cidr) {
            let fix = format!("Take a range inside {}.", ALLOWED.join(", "));
            return refuse(format!("{cidr} is not a private IPv4 range"), &fix);
        }
        let earlier = all[..index].iter().map(|&other| (other, "another remote network"));
        let mut others = reserved.iter().copied().chain(earlier);
        if let Some((other, what)) = others.find(|&(other, _)| overlap(cidr, other)) {
            return refuse(format!("{cidr} overlaps {other}, {what}"), "Take another range.");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(nodes: &[&str], pods: &[&str]) -> Option<String> {
        let parsed = |list: &[&str]| Vec::from_iter(list.iter().map(|cidr| cidr.parse().unwrap()));
        let vpc = [("10.0.0.0/16".parse().unwrap(), "a network of the VPC")];
        check(&parsed(nodes), &parsed(pods), &vpc).err().map(|problem| problem.cause)
    }

    #[test]
    fn only_private_ranges_that_are_apart_are_taken() {
        assert_eq!(cause(&["10.200.0.0/20"], &["100.64.0.0/12"]), None);
        assert_eq!(cause(&["11.0.0.0/8"], &[]).unwrap(), "11.0.0.0/8 is not a private IPv4 range");
        assert_eq!(
            cause(&["10.0.0.0/8"], &[]).unwrap(),
            "10.0.0.0/8 overlaps 10.0.0.0/16, a network of the VPC"
        );
        assert_eq!(
            cause(&["10.8.0.0/16"], &["10.8.1.0/24"]).unwrap(),
            "10.8.1.0/24 overlaps 10.8.0.0/16, another remote network"
        );
    }

    #[test]
    fn a_list_takes_fifteen() {
        let cidrs = Vec::from_iter((1..=16).map(|n| format!("10.{n}.0.0/16")));
        let cidrs = Vec::from_iter(cidrs.iter().map(String::as_str));
        assert_eq!(cause(&cidrs[..15], &cidrs[15..]), None);
        assert!(cause(&cidrs, &[]).unwrap().contains("16 node networks"));
    }
}
