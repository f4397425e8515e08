//! Whether the owner's firewalls let the node work, and what ours keeps from the host.

use firewall::control::{Refusal, RefusedTarget};
use jiff::SignedDuration;
use model::Problem;
use model::firewall::allow::{AllowRule, PortRange, Transport};
use model::health::Outcome;

use crate::health::view::NodeView;

/// After this long without another packet, a refusal is no longer pointed out.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
const MAX_SHOWN: usize = 5;

pub fn judge(view: &NodeView) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    for obstacle in &view.obstacles {
        let problem = obstacle.problem.clone();
        outcomes.push(if obstacle.is_deliberate {
            Outcome::Warn(problem)
        } else {
            Outcome::Fail(problem)
        });
    }
    if let Some(rule) = &view.inherited_ssh_rule {
        outcomes.push(Outcome::Warn(Problem::new(
            "sshd is open to a part of the overlay, because nodegraft 0.1 has joined this node",
            format!("spec.firewall.allow is taken to be [{rule}]"),
            "Write that in the configuration to keep it, or `allow: []` to close it.",
        )));
    }
    if let Some(status) = &view.firewall {
        outcomes.extend(status.host_failure.clone().map(Outcome::Fail));
        let recent = status.refusals.iter().filter(|refusal| view.now < refusal.last_seen + RECENT);
        outcomes.extend(recent.take(MAX_SHOWN).map(|refusal| Outcome::Warn(explained(refusal))));
    }
    if outcomes.is_empty() {
        outcomes.push(Outcome::pass("no rule of the host's is known to block the node"));
    }
    outcomes
}

fn explained(Refusal { packets, flow, .. }: &Refusal) -> Problem {
    let source = flow.source;
    let port = flow.port.zip(Transport::parse(&flow.protocol));
    let port = port.map(|(port, transport)| PortRange { transport, first: port, last: port });
    let called =
        port.map_or_else(|| format!("protocol {}", flow.protocol), |port| port.to_string());
    let rule = AllowRule { ports: Vec::from_iter(port), networks: vec![source.into()] };
    let (what, fix) = match flow.target {
        RefusedTarget::Host => (
            format!("the overlay may not reach {called} on this host"),
            format!("To allow it, add {rule} to spec.firewall.allow."),
        ),
        RefusedTarget::Forwarded(address) => (
            format!(
                "the overlay may not reach {called} of {address}, to which this host forwards a port"
            ),
            format!(
                "To allow it, add {rule} to spec.firewall.allow, with the port as it is published."
            ),
        ),
        RefusedTarget::Metadata(address) => (
            format!("pods may not reach the metadata service at {address}"),
            "To allow it, set spec.firewall.podMetadata to allow.".into(),
        ),
    };
    Problem::new(what, format!("packets refused from {source}: {packets}"), fix)
}
