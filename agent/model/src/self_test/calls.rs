//! Whose fault it is when a pod cannot reach what its machine can.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;

use crate::Problem;
use crate::findings::Outcome;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CallFailure {
    Silence,
    /// By a TCP reset, or an ICMP "port unreachable".
    Refused,
    /// Any other error of the socket.
    Unreachable(String),
    /// A name server has answered, with this error.
    DnsError(String),
}

impl fmt::Display for CallFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Silence => f.write_str("no answer came"),
            Self::Refused => f.write_str("it was refused"),
            Self::Unreachable(error) => f.write_str(error),
            Self::DnsError(code) => write!(f, "the answer was \"{code}\""),
        }
    }
}

/// What connection tracking knows of a call. The kernel records one only when its first packet has
/// passed every rule on the machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trace {
    Unrecorded,
    Sent {
        /// After a Service's DNAT.
        to: Ipv4Addr,
        is_masqueraded: bool,
        is_answered: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// A TCP port outside the cluster's networks.
    Outside,
    /// The `kubernetes` Service, or one of its endpoints.
    ApiServer,
    ClusterDns,
    NameServer,
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Outside => "hosts outside the cluster",
            Self::ApiServer => "the kubernetes Service",
            Self::ClusterDns => "the cluster's DNS",
            Self::NameServer => "this machine's name server",
        })
    }
}

/// A call from the pod network, to an address that has just answered the machine itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PodCall {
    pub destination: Destination,
    pub address: SocketAddr,
    pub result: Result<(), CallFailure>,
    /// `None` if the kernel does not tell.
    pub trace: Option<Trace>,
}

/// How the pods' packets are meant to travel.
#[derive(Debug, Clone, Copy)]
pub struct PodPath {
    pub pod_cidr: Ipv4Net,
    pub masquerades: bool,
    /// The owner has a rule that denies some of them on purpose.
    pub is_restricted: bool,
}

const FIREWALL_FIX: &str = "Find the rule with `nft list ruleset` and `iptables-save`, and let the interface graft-pods pass it. Also check `ip rule` and `sysctl -ar '\\.(forwarding|rp_filter)$'`. If it is intended, add --skip self-test.";
const NAT_FIX: &str = "Find the rule in the nat table's POSTROUTING chain that takes the pods' packets ahead of NODEGRAFT-POSTROUTING, and leave the pod CIDR out of it.";

impl PodCall {
    /// It fails only where the fault is proved to be this machine's.
    pub fn judge(&self, path: &PodPath) -> Outcome {
        let Self { destination, address, .. } = self;
        let Err(failure) = &self.result else {
            return Outcome::pass(format!("a pod reaches {destination}, at {address}"));
        };
        let what = format!("pods cannot reach {destination}");
        let seen = format!("{address} answers this machine, but for a pod {failure}");
        match self.local_fault(failure, path) {
            Some((fault, fix)) => {
                let problem = Problem::new(what, format!("{seen}: {fault}"), fix);
                if path.is_restricted { Outcome::Warn(problem) } else { Outcome::Fail(problem) }
            }
            None => Outcome::Warn(Problem::new(
                what,
                seen,
                format!(
                    "If that is not intended, have the routes, security groups, NetworkPolicies and access lists on the way admit {}.",
                    path.pod_cidr
                ),
            )),
        }
    }

    fn local_fault(
        &self,
        failure: &CallFailure,
        path: &PodPath,
    ) -> Option<(&'static str, &'static str)> {
        let looks_like_host = self.destination == Destination::Outside && path.masquerades;
        let is_tcp = matches!(self.destination, Destination::Outside | Destination::ApiServer);
        match (self.trace?, failure) {
            (_, CallFailure::DnsError(_)) => None,
            // A reset from afar erases the record too.
            (Trace::Unrecorded, CallFailure::Refused) if is_tcp && !looks_like_host => None,
            (Trace::Unrecorded, _) => {
                Some(("this machine does not let the call out", FIREWALL_FIX))
            }
            (Trace::Sent { is_masqueraded: false, .. }, _) if looks_like_host => {
                Some(("the call has left this machine without being masqueraded", NAT_FIX))
            }
            (Trace::Sent { is_answered: true, .. }, CallFailure::Silence) => Some((
                "the answer has reached this machine, which does not pass it on",
                FIREWALL_FIX,
            )),
            (Trace::Sent { to, .. }, CallFailure::Silence) if path.pod_cidr.contains(&to) => {
                Some(("it is lost between two pods of this machine", FIREWALL_FIX))
            }
            (Trace::Sent { .. }, _) => None,
        }
    }
}
