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

    /// Where peers get in if the router forwards `port`. STUN cannot show that, so behind any NAT it
    /// is announced. Probes are keyed to a pair, so no other machine can answer there.
    pub fn forwarded_endpoint(self, public: SocketAddr, port: u16) -> Option<SocketAddr> {
        let may_have_nat = matches!(self, Self::Easy | Self::Hard | Self::Unknown);
        (may_have_nat && public.port() != port).then(|| SocketAddr::new(public.ip(), port))
    }

    /// `port` is the overlay's UDP port on this machine.
    pub fn advice(self, port: u16) -> String {
        match self {
            Self::None => format!(
                "There is no NAT. Peers reach this machine directly if its firewall lets UDP port {port} in."
            ),
            Self::Easy => {
                "The NAT keeps one public port, so paths are direct except to peers behind a hard NAT.".into()
            }
            Self::Hard => format!(
                "The NAT picks a new port for each destination, so traffic to peers behind any NAT is \
                relayed, unless the router forwards its UDP port {port} to the same port of this machine. \
                Each machine behind that router needs a port of its own, in spec.overlay.port."
            ),
            Self::Blocked => format!(
                "UDP does not reach the hub, so all traffic beyond this LAN is relayed over TCP. \
                Allow outbound UDP from port {port}."
            ),
            Self::Unknown => {
                "The kind of NAT is not known; telling it needs UDP to the hub's second STUN port.".into()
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
