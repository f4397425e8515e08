//! What kind of NAT a machine is behind, and what that means for a pair of machines.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Nat {
    None,
    /// One public port serves every destination.
    Easy,
    Hard,
    /// No UDP gets through.
    Blocked,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Nat {
    /// Takes the addresses that the hub's two STUN ports saw.
    pub fn classify(seen: [Option<SocketAddr>; 2], own: &[IpAddr]) -> Self {
        match seen {
            [None, _] => Self::Blocked,
            [Some(first), _] if own.contains(&first.ip()) => Self::None,
            [Some(_), None] => Self::Unknown,
            [first, second] if first == second => Self::Easy,
            _ => Self::Hard,
        }
    }

    pub fn advice(self) -> &'static str {
        match self {
            Self::None => {
                "There is no NAT. Peers reach this machine directly if its firewall lets the overlay's UDP port in."
            }
            Self::Easy => {
                "The NAT keeps one public port, so paths are direct except to peers behind a hard NAT."
            }
            Self::Hard => {
                "The NAT picks a new port for each destination, so traffic to peers behind any NAT is \
                relayed. Forward the overlay's UDP port (41641 by default) to this machine, or have the router keep source ports."
            }
            Self::Blocked => {
                "UDP does not reach the hub, so all traffic beyond this LAN is relayed over TCP. \
                Allow outbound UDP from the overlay's port (41641 by default)."
            }
            Self::Unknown => {
                "The kind of NAT is not known; telling it needs UDP to the hub's second STUN port."
            }
        }
    }

    /// Why a pair is relayed.
    pub fn relay_reason(self, theirs: Self) -> &'static str {
        match (self, theirs) {
            (Self::Blocked, _) => "UDP is blocked on this machine's network",
            (_, Self::Blocked) => "UDP is blocked on the peer's network",
            (Self::Hard, Self::Hard) => {
                "both machines are behind a hard NAT, which picks a new port for each destination"
            }
            (Self::Hard, Self::Easy) => {
                "this machine is behind a hard NAT, and the peer's NAT admits only ports that it knows"
            }
            (Self::Easy, Self::Hard) => {
                "the peer is behind a hard NAT, and this machine's NAT admits only ports that it knows"
            }
            _ => {
                "no probe has been answered yet; a firewall between the two may drop the overlay's UDP"
            }
        }
    }
}
